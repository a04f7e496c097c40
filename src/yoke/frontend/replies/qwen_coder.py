"""Qwen3-Coder: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, a tag to a line.

Values are bare text, so only the tool's schema tells the number 1 from the string "1".
"""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from yoke.frontend.lark import TEXT
from yoke.frontend.replies.format import Fixed, Format, json_of
from yoke.frontend.replies.hermes import CLOSE, OPEN
from yoke.frontend.replies.pieces import Pieces
from yoke.frontend.replies.scanner import Scanner, Wait, discard
from yoke.frontend.replies.tools import NAME, NOTES, Function, Tools, lists_parameters

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
# Within a line, the closing tag may be a value's own text, so it counts only before another tag.
_AFTER_VALUE = (
    *(f"\n{tag}" for tag in (_END_PARAMETER, _PARAMETER, _END_FUNCTION)),
    *(_END_PARAMETER + gap + tag for gap in ("", " ", "\n", "\n\n") for tag in (_PARAMETER, _END_FUNCTION)),
)

_BREADTH = 64  # how far a schema is searched for types, which happens between tokens
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the templates show past calls
_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class QwenCoder(Format):
    OPENINGS = (OPEN, _FUNCTION)  # the models often leave the outer tag out
    MARKERS = (OPEN, CLOSE)
    FRAME = ("\n", f"\n{CLOSE}\n{OPEN}\n", f"\n{CLOSE}")
    RULES = (
        f"AFTER_VALUE: {' | '.join(map(json.dumps, _AFTER_VALUE))}\n"
        rf'VALUE: ({TEXT} & ~({TEXT} AFTER_VALUE {TEXT})) "\n{_END_PARAMETER}\n"'
    )

    def fits(self, template: str) -> bool:
        return OPEN in template and _FUNCTION in template and _PARAMETER in template

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        lines = [OPEN, f"{_FUNCTION}{name}>"]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines += [f"{_PARAMETER}{key}>", text, _END_PARAMETER]
        return "\n".join([*lines, _END_FUNCTION, CLOSE])

    def grammar(self, function: Function, fixed: Fixed) -> str:
        schema = function.schema
        if _fits_tags(schema):
            required = set(schema.get("required", ()))
            body = " ".join(
                f"({_parameter(key, inner, function, fixed)}){'' if key in required else '?'}"
                for key, inner in schema["properties"].items()
            )
        else:  # tags cannot be held to this schema, so the body is its JSON
            body = json_of(schema, function) + r' "\n"'
        head = fixed(f"{_FUNCTION}{function.name}>\n")
        return f"{head} {body} {fixed(_END_FUNCTION)}"

    def read_calls(self, scan: Scanner, out: Pieces, tools: Tools) -> Wait[None]:
        tagged = yield from scan.take(OPEN)
        if not (yield from scan.token(_FUNCTION)) or not NAME.fullmatch(name := (yield from _label(scan))):
            return
        # Without the outer tag it may be prose, and no grammar has held it to its schema.
        if not tagged and (name not in tools.functions or tools.strict):
            return
        out.call(name)
        yield from scan.spaces()
        if (yield from scan.peek()) == "{":
            yield from scan.json(out.arguments)
        else:
            yield from _read_parameters(scan, out, tools.functions.get(name, Function(name)).parameters or {})
        out.end_call()
        yield from scan.token(_END_FUNCTION)
        yield from scan.token(CLOSE)


def _label(scan: Scanner) -> Wait[str]:
    parts: list[str] = []
    yield from scan.until((">", "\n"), parts.append)
    return "".join(parts)


def _read_parameters(scan: Scanner, out: Pieces, schema: dict[str, Any]) -> Wait[None]:
    properties = schema.get("properties")
    separator = "{"
    while (yield from scan.before((_PARAMETER, _END_FUNCTION, CLOSE, OPEN), discard)) == _PARAMETER:
        yield from scan.take(_PARAMETER)
        key = yield from _label(scan)
        inner = properties.get(key) if isinstance(properties, dict) else None
        out.arguments(f"{separator}{_quoted(key)}: ")
        separator = ", "
        yield from scan.take("\n")
        if _is_bare_string(inner):
            out.arguments('"')
            yield from scan.before(_AFTER_VALUE, lambda text: out.arguments(_quoted(text)[1:-1]))
            out.arguments('"')
        else:
            parts: list[str] = []
            yield from scan.before(_AFTER_VALUE, parts.append)
            out.arguments(_typed("".join(parts), _types(inner, schema)))
    if separator != "{":
        out.arguments("}")


def _typed(text: str, types: set[str]) -> str:
    """The text as JSON of one of the types, or of any if there are none. Failing that, it is a string."""
    literal = _PYTHON.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        kind = _TYPES[type(msgspec.json.decode(literal))]
        if not types or kind in types or "string" not in types:
            return literal
    return _quoted(text)


def _types(schema: object, root: dict[str, Any]) -> set[str]:
    """The JSON types that a schema names, through its unions and references."""
    types: set[str] = set()
    pending = [schema]
    for entry in islice(pending, _BREADTH):
        if not isinstance(entry, dict):
            continue
        names = (name for name in _listed(entry, "type") if isinstance(name, str))
        types.update("number" if name == "integer" else name for name in names)
        types.update(_TYPES[type(value)] for value in _listed(entry, "enum"))
        types.update([_TYPES[type(entry["const"])]] if "const" in entry else [])
        pending += _listed(entry, "anyOf") + _listed(entry, "oneOf") + _listed(entry, "allOf")
        if isinstance(reference := entry.get("$ref"), str):
            group, _, name = reference.removeprefix("#/").partition("/")
            if isinstance(root.get(group), dict):
                pending.append(root[group].get(name))
    return types


def _parameter(key: str, schema: Any, function: Function, fixed: Fixed) -> str:
    head, tail = fixed(f"{_PARAMETER}{key}>\n"), fixed(f"\n{_END_PARAMETER}\n")
    if not _is_bare_string(schema):
        return f"{head} {json_of(schema, function)} {tail}"
    if "enum" not in schema:
        return f"{head} VALUE"
    return f"{head} ({' | '.join(map(fixed, schema['enum']))}) {tail}"


def _is_bare_string(schema: object) -> bool:
    """Whether a value is its text. Under a grammar, a string with other rules is written as JSON."""
    if not isinstance(schema, dict) or schema.get("type") != "string" or schema.keys() - NOTES - {"enum"}:
        return False
    values = schema.get("enum", ["any"])
    return isinstance(values, list) and set(map(type, values)) == {str} and "" not in values


def _fits_tags(schema: dict[str, Any]) -> bool:
    """Whether each parameter's schema can be enforced alone."""
    return (
        lists_parameters(schema)
        and schema["additionalProperties"] is False
        and all(re.fullmatch(r"[^<>\n]+", key) for key in schema["properties"])
        and all(isinstance(inner, dict) for inner in schema["properties"].values())
        and b'"$ref"' not in msgspec.json.encode(schema)
    )


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value[:_BREADTH] if isinstance(value, list) else [value]


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()
