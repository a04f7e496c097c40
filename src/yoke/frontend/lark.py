"""Each kind of constraint, written in llguidance's dialect of Lark."""

import json as jsonlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from yoke.errors import RequestError
from yoke.frontend import checks, limits
from yoke.frontend.structured import StructuredOutputsParams
from yoke.frontend.tokenizer import Tokenizer

TEXT = "/(?s:.*)/"
# Room for indented JSON, but none for the endless blanks that a small model falls into.
_WHITESPACE = r"\x20|\n[\x20\t]{0,32}"
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# The keywords whose values are schemas by name, and those whose values are not schemas.
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST_NUMBER = 10**18


class _Structure(msgspec.Struct):
    begin: str
    schema: dict[str, Any] | bool
    end: str


class _StructuralTag(msgspec.Struct):
    structures: list[_Structure]
    triggers: list[str]


def grammar(params: StructuredOutputsParams, tokenizer: Tokenizer) -> str:
    from llguidance import regex_to_lark

    if params.regex is not None:
        pattern = regex_to_lark(_bounded(params.regex), use_ascii="d")
        return f"start: /{pattern}/" if pattern else 'start: ""'
    if params.choice is not None:
        # One terminal, as the parser limits a rule's alternatives.
        return f"start: CHOICE\nCHOICE: {' | '.join(map(_quote, params.choice))}"
    if params.grammar is not None:
        return _lark(params.grammar.removeprefix("\ufeff").replace("\r\n", "\n"))
    if params.structural_tag is not None:
        return _tagged(params, tokenizer)
    return f"start: {json({'type': 'object'} if params.json_object else params.json, params)}"


def json(schema: Any, style: StructuredOutputsParams | None = None, *, lenient: bool = False) -> str:
    """An expression for the JSON that a schema allows: a dict, its text, or a pydantic class.

    If `lenient`, keywords that cannot be enforced are ignored and not refused.
    """
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        schema = _parse("The JSON schema", schema)
    if schema is True:
        schema = {}
    if not isinstance(schema, Mapping):
        raise checks.invalid("The JSON schema", "an object", schema)

    options: dict[str, Any] = {"whitespace_pattern": (style and style.whitespace_pattern) or _WHITESPACE}
    if style and (style.disable_any_whitespace or style.whitespace_pattern == ""):
        options = {"whitespace_flexible": False}
    if lenient:
        options["lenient"] = True
    try:
        text = jsonlib.dumps(schema, ensure_ascii=False, allow_nan=False)
        schema = jsonlib.loads(checks.text("The JSON schema", text, limits.MAX_GRAMMAR_LENGTH))  # a copy
        parts = _subschemas(schema)
        _simplify(parts)
        _close_objects(parts, style.disable_additional_properties if style else None)
        if not isinstance(own := schema.get("x-guidance", {}), dict):
            raise checks.invalid("x-guidance", "an object", own)
        schema["x-guidance"] = options | own
        return f"%json {jsonlib.dumps(schema, ensure_ascii=False)}"
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The JSON schema is malformed: {error}.") from None


def literal(text: str, tokenizer: Tokenizer) -> str:
    """An expression for fixed text. It cannot be part of a terminal, as it may hold special tokens."""
    return " ".join(map(_piece, tokenizer.split_special(text))) or '""'


def until(name: str, marker: str, tokenizer: Tokenizer) -> str:
    """Rules by which `name` is free text, up to and including the first `marker`."""
    first, *rest = tokenizer.split_special(marker)
    laziness = "[lazy]" if isinstance(first, str) else ""  # no text matches a special token
    return f"{name}: {name}_head {' '.join(map(_piece, rest))}\n{name}_head{laziness}: {TEXT} {_piece(first)}"


def after_reasoning(start: str | None, end: str, answer: str, tokenizer: Tokenizer) -> str:
    """A grammar for reasoning, then the expression `answer`. Reasoning that has a `start` is optional."""
    rules = f"reasoning: thought /\\n{{1,2}}/?\n{until('thought', end, tokenizer)}"
    if not start:
        return f"start: reasoning {answer}\n{rules}"
    # A lazy opening ends there even if the answer could begin with the same text.
    laziness = "[lazy]" if tokenizer.split_special(start) == [start] else ""
    return f"start: (opening reasoning)? {answer}\nopening{laziness}: {literal(start, tokenizer)}\n{rules}"


def _quote(text: str) -> str:
    return jsonlib.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _piece(piece: str | int) -> str:
    return _quote(piece) if isinstance(piece, str) else f"<[{piece}]>"


def _parse(what: str, text: str) -> Any:
    try:
        return msgspec.json.decode(checks.text(what, text, limits.MAX_GRAMMAR_LENGTH).removeprefix("\ufeff"))
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"{what} is not valid JSON: {error}.") from None


def _bounded(pattern: str) -> str:
    if (count := pattern.count("?") + pattern.count("*")) > limits.MAX_OPTIONAL_PARTS:
        raise RequestError(f"A pattern has ? or * {count} times; the limit is {limits.MAX_OPTIONAL_PARTS}.")
    return pattern


def _simplify(parts: list[dict[str, Any]]) -> None:
    """Schema generators write rules that say next to nothing, and that llguidance would refuse."""
    for part in parts:
        if isinstance(part.get("pattern"), str):
            _bounded(part["pattern"])
        if part.get("propertyNames") == {"type": "string"}:
            del part["propertyNames"]
        for key, sign in _BOUNDS.items():  # the range of a 64-bit type, say
            if isinstance(bound := part.get(key), int | float) and sign * bound > _LARGEST_NUMBER:
                part[key] = sign * _LARGEST_NUMBER


def _close_objects(parts: list[dict[str, Any]], wanted: bool | None) -> None:
    """Objects that list their properties get no others, unless they say so. Models would invent some."""
    if wanted or (wanted is None and not any(map(_needs_open_objects, parts))):
        for part in parts:
            if part.get("properties"):
                part.setdefault("additionalProperties", False)


def _needs_open_objects(part: dict[str, Any]) -> bool:
    """Whether closing objects might leave no reply, or let one through that the schema forbids."""
    listed, required, least = part.get("properties"), part.get("required"), part.get("minProperties", 0)
    # Each of these describes the same value, and none knows the others' properties.
    descriptions = bool(listed or required or least) + len(part.keys() & {"anyOf", "oneOf", "$ref"})
    descriptions += bool(listed and part.keys() & {"enum", "const"})
    if isinstance(joined := part.get("allOf"), list):
        descriptions += len(joined)
    return (
        descriptions > 1
        or ("oneOf" in part and "discriminator" not in part)
        or (isinstance(listed, dict) and isinstance(least, int | float) and least > len(listed) > 0)
        or (
            isinstance(listed, dict)
            and isinstance(required, list)
            and any(str(name) not in listed for name in required)
        )
    )


def _subschemas(schema: object) -> list[dict[str, Any]]:
    found, pending = [], [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            found.append(part)
            for key, value in part.items():
                if key not in _DATA:
                    pending += (
                        value.values() if key in _NAMED_SCHEMAS and isinstance(value, dict) else [value]
                    )
    return found


def _lark(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    rules = len(_GBNF_RULE.findall(text))
    if not rules:
        return text
    if rules > limits.MAX_GBNF_RULES or len(text) > limits.MAX_GBNF_LENGTH:
        raise RequestError(
            f"The GBNF grammar has {rules} rules and {len(text)} characters; the limits are "
            f"{limits.MAX_GBNF_RULES} and {limits.MAX_GBNF_LENGTH}. Lark may be longer."
        )
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # it raises nothing narrower
        raise RequestError(f"The GBNF grammar is invalid: {error!s:.300}") from None


def _tagged(params: StructuredOutputsParams, tokenizer: Tokenizer) -> str:
    """Free text, in which a trigger must go on as one of the structures that begin with it."""
    given = params.structural_tag
    try:
        tag = msgspec.convert(
            _parse("structural_tag", given) if isinstance(given, str) else given, _StructuralTag
        )
    except msgspec.ValidationError as error:
        raise RequestError(
            f"structural_tag needs triggers, and structures with begin, schema and end: {error}."
        ) from None
    triggers = checks.items("triggers", set(tag.triggers), limits.MAX_STOPS)
    if not tag.structures or "" in triggers:
        raise RequestError("structural_tag needs at least one structure, and no empty trigger.")
    endings: dict[str, list[str]] = {}
    for structure in checks.items("structures", tag.structures, limits.MAX_ALTERNATIVES):
        fitting = [trigger for trigger in triggers if structure.begin.startswith(trigger)]
        if not fitting:
            raise RequestError(f"The structure {structure.begin!r:.100} begins with none of the triggers.")
        trigger = min(fitting, key=len)  # the first to be completed
        rest, end = (literal(text, tokenizer) for text in (structure.begin[len(trigger) :], structure.end))
        endings.setdefault(trigger, []).append(f"{rest} {json(structure.schema, params)} {end}")
    tags = (f"trigger{place} ({' | '.join(options)})" for place, options in enumerate(endings.values()))
    rules = (until(f"trigger{place}", trigger, tokenizer) for place, trigger in enumerate(endings))
    return "\n".join([f"start: ({' | '.join(tags)})* {TEXT}", *rules])
