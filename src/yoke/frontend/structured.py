"""The shape that a reply must take, and the fields of a request that can ask for one."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, fields
from typing import Any

from yoke.errors import RequestError
from yoke.frontend import checks, limits

KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")

# vLLM's older fields, each with the kind that it sets.
_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")} | {
    "structural_tag": "structural_tag"
}
# They steer vLLM's choice among its libraries.
_IGNORED = frozenset(("backend", "disable_fallback"))


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Exactly one of the first six fields is set. Names follow vLLM."""

    json: Any = None  # a schema: a dict, its text, or a pydantic class
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    structural_tag: str | Mapping[str, Any] | None = None
    # For JSON:
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None  # None disables them where that is safe

    field = "structured_outputs"  # the one that an error names

    def __post_init__(self) -> None:
        if self.json_object is not None:
            self.json_object = checks.boolean("json_object", self.json_object) or None
        given = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            raise RequestError(
                f"structured_outputs needs exactly one of {', '.join(KINDS)}, "
                f"but has {' and '.join(given) or 'none'}.",
                "structured_outputs",
            )
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                checks.text(name, getattr(self, name), limits.MAX_GRAMMAR_LENGTH)
        checks.boolean("disable_any_whitespace", self.disable_any_whitespace)
        if self.disable_additional_properties is not None:
            checks.boolean("disable_additional_properties", self.disable_additional_properties)
        if self.choice is not None:
            entries = checks.items("choice", self.choice, limits.MAX_ALTERNATIVES)
            self.choice = [checks.text("choice", entry) for entry in entries]
            if not entries:
                raise RequestError("choice cannot be an empty list.", "choice")

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    @classmethod
    def read(cls, value: object) -> "StructuredOutputsParams | None":
        """A checked copy of an instance, or of a dict of its fields. An empty dict asks for nothing."""
        if isinstance(value, StructuredOutputsParams):
            value = copy(value)
            value.__post_init__()
            return value
        if not isinstance(value, Mapping):
            raise checks.invalid("structured_outputs", f"an object with one of {', '.join(KINDS)}", value)
        given = {name: entry for name, entry in value.items() if entry is not None and name not in _IGNORED}
        for name in given.keys() - {entry.name for entry in fields(cls)}:
            raise RequestError(f"structured_outputs has no field {name!s:.50}.", "structured_outputs")
        return cls(**given) if given else None


@dataclass(kw_only=True)
class GuidedDecodingParams(StructuredOutputsParams):
    """The name in older vLLM, for `SamplingParams(guided_decoding=...)`."""

    backend: str | None = None  # no effect


def from_fields(body: Mapping[str, Any]) -> StructuredOutputsParams | None:
    """The constraint of an HTTP request, from `response_format`, `structured_outputs` or `guided_*`."""
    asked = {name: {kind: body[name]} for name, kind in _GUIDED.items() if body.get(name) is not None}
    if body.get("structured_outputs") not in (None, {}):
        asked["structured_outputs"] = body["structured_outputs"]
    shape = _response_format(body["response_format"]) if body.get("response_format") is not None else None
    # Clients send json_object beside a schema, which says more.
    if shape and not (asked and "json_object" in shape):
        asked["response_format"] = shape
    if len(asked) > 1:
        raise RequestError(f"{' and '.join(asked)} cannot be used together.", next(iter(asked)))
    for name, entries in asked.items():
        if (pattern := body.get("guided_whitespace_pattern")) is not None and isinstance(entries, Mapping):
            entries = {**entries, "whitespace_pattern": pattern}
        try:
            params = StructuredOutputsParams.read(entries)
        except RequestError as error:
            raise RequestError(str(error), name) from None
        if params:
            params.field = name
            return params
    return None


def _response_format(value: object) -> dict[str, Any] | None:
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict(schema)}:
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return {"json": schema}
        case {"type": "json_schema", "schema": schema} if schema is not None:  # as in the Responses API
            return {"json": schema}
        case {"type": "json_schema"}:
            raise RequestError("A response_format of type json_schema needs a schema.", "response_format")
        case {"type": "structural_tag"}:
            return {"structural_tag": value}
    raise checks.invalid(
        "response_format", "an object whose type is text, json_object, json_schema or structural_tag", value
    )
