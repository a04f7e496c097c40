"""Mistral: `[TOOL_CALLS]f[ARGS]{"x": 1}`, and in older models `[TOOL_CALLS][{"name": "f", ...}, ...]`."""

import json
from hashlib import sha256
from typing import Any
from uuid import uuid4

from yoke.frontend.replies import json_call
from yoke.frontend.replies.format import Fixed, Format, Message, json_of
from yoke.frontend.replies.pieces import Pieces
from yoke.frontend.replies.scanner import Scanner, Wait, discard
from yoke.frontend.replies.tools import NAME, Function, Tools

_OPEN, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9  # the templates refuse any other


class Mistral(Format):
    """Reads both layouts, and writes the newer."""

    OPENINGS = (_OPEN,)
    MARKERS = (_OPEN, _ID, _ARGS)
    FRAME = ("", _OPEN, "")

    def fits(self, template: str) -> bool:
        return _OPEN in template and _ARGS in template

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{_OPEN}{name}{_ARGS}{json.dumps(arguments, ensure_ascii=False)}"

    def grammar(self, function: Function, fixed: Fixed) -> str:
        call_id = f"({fixed(_ID)} /[a-zA-Z0-9]{{{_ID_LENGTH}}}/)?"
        return f"{fixed(function.name)} {call_id} {fixed(_ARGS)} {json_of(function.schema, function)}"

    def read_calls(self, scan: Scanner, out: Pieces, tools: Tools) -> Wait[None]:
        yield from scan.take(_OPEN)
        if (yield from scan.token("[")):
            while (yield from json_call.read(scan, out)) and (yield from scan.token(",")):
                pass
            yield from scan.token("]")
            return
        parts: list[str] = []
        mark = yield from scan.before((*self.MARKERS, "{", " ", "\n"), parts.append)
        if mark in (_ID, _ARGS, "{") and NAME.fullmatch(name := "".join(parts)):
            out.call(name)
            yield from scan.before((_ARGS, "{"), discard)
            yield from scan.take(_ARGS)
            yield from scan.spaces()
            if (yield from scan.peek()) != "[":  # the next call, after one with no arguments
                yield from json_call.read_arguments(scan, out.arguments)
            out.end_call()

    def new_id(self) -> str:
        return uuid4().hex[:_ID_LENGTH]

    def adapt(self, messages: list[Message]) -> list[Message]:
        """A conversation may hold ids from another model, or none."""
        for place, message in enumerate(messages):
            # The older templates write the tools before every message that equals the user's last.
            message["place"] = place
            if message["role"] == "tool":
                message["tool_call_id"] = _short(message.get("tool_call_id", ""))
            for call in message.get("tool_calls", ()):
                call["id"] = _short(call.get("id", ""))
        return messages


class MistralArray(Mistral):
    FRAME = ("[", ", ", "]")
    HABIT = " "
    RULES = json_call.RULES

    def fits(self, template: str) -> bool:
        return _OPEN in template and _ARGS not in template

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{_OPEN}[{json_call.spell(name, arguments)}]"

    def grammar(self, function: Function, fixed: Fixed) -> str:
        return json_call.grammar(function, fixed)


def _short(call_id: str) -> str:
    if len(call_id) == _ID_LENGTH and call_id.isalnum():
        return call_id
    return sha256(call_id.encode(errors="replace")).hexdigest()[:_ID_LENGTH]
