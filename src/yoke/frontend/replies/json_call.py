"""A call as a JSON object with a name and arguments, which several formats wrap."""

import json
from collections.abc import Container
from typing import Any

import msgspec

from yoke.frontend.replies.format import Fixed, json_of
from yoke.frontend.replies.pieces import Pieces
from yoke.frontend.replies.scanner import Scanner, Wait, Write, discard
from yoke.frontend.replies.tools import Function

# An answer in JSON may begin like a call and the lexer is greedy, so these are JSON's own lexemes. While both
# are possible, JSON's rule takes the spaces. All tools share the rules, as the parser limits what is pending.
RULES = 'before_name: "{" "\\"name\\"" ":" " "?\ncomma: "," " "?'


def spell(name: str, arguments: dict[str, Any], key: str = "arguments") -> str:
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def grammar(function: Function, fixed: Fixed, key: str = "arguments") -> str:
    name, label = fixed(f'"{function.name}"'), fixed(f'"{key}": ')
    return f'before_name {name} comma {label} {json_of(function.schema, function)} "}}"'


def read(scan: Scanner, out: Pieces, names: Container[str] | None = None) -> Wait[bool]:
    """Whether the object closed. With `names`, one that does not call any of them is given up early."""
    if not (yield from scan.token("{")):
        return False
    early: list[str] = []  # arguments that come before the name
    has_arguments = False
    while (key := (yield from _string(scan))) is not None and (yield from scan.token(":")):
        if key == "name" and not out.in_call:
            name = yield from _string(scan)
            if not name or (names is not None and name not in names):
                return False
            out.call(name)
            out.arguments("".join(early))
        elif key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            yield from read_arguments(scan, out.arguments if out.in_call else early.append)
        elif names is None or out.in_call or key == "type":
            yield from scan.json(discard)
        else:
            return False
        if not (yield from scan.token(",")):
            break
    closed = yield from scan.token("}")
    if out.in_call:
        out.end_call()
    return bool(closed)


def read_arguments(scan: Scanner, write: Write) -> Wait[None]:
    yield from scan.spaces()
    first = yield from scan.peek()
    if first == '"':  # the object's text in a string, as in OpenAI's API
        write((yield from _string(scan)) or "")
    else:
        yield from scan.json(discard if first == "n" else write)  # null is no arguments


def _string(scan: Scanner) -> Wait[str | None]:
    yield from scan.spaces()
    if (yield from scan.peek()) != '"':
        return None
    parts: list[str] = []
    yield from scan.json(parts.append)
    try:
        return msgspec.json.decode("".join(parts), type=str)
    except ValueError:
        return None
