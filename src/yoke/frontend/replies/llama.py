"""Llama 3: the whole reply is `{"name": "f", "parameters": {"x": 1}}`, perhaps after `<|python_tag|>`."""

from typing import Any

from yoke.frontend.replies import json_call
from yoke.frontend.replies.format import Fixed, Format, Message
from yoke.frontend.replies.pieces import Pieces
from yoke.frontend.replies.scanner import Scanner, Wait
from yoke.frontend.replies.tools import Function, Tools

_TAG = "<|python_tag|>"


class Llama(Format):
    OPENINGS = ("",)
    MARKERS = ()  # the tag says nothing that the object does not
    FRAME = ("", None, "")
    HABIT = _TAG
    RULES = json_call.RULES

    def fits(self, template: str) -> bool:
        return "ipython" in template and '"parameters": ' in template

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        return json_call.spell(name, arguments, "parameters")

    def grammar(self, function: Function, fixed: Fixed) -> str:
        return json_call.grammar(function, fixed, "parameters")

    def read(self, scan: Scanner, out: Pieces, tools: Tools) -> Wait[None]:
        out.content((yield from scan.spaces()))
        yield from scan.take(_TAG)
        while (yield from self._attempt(scan, out, tools)):
            yield from scan.token(";", ",")
        yield from scan.rest(out.content)

    def read_calls(self, scan: Scanner, out: Pieces, tools: Tools) -> Wait[None]:
        # Nothing else tells a call from an answer in JSON.
        yield from json_call.read(scan, out, tools.functions)

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The templates take one call in a turn, so each gets its own, before its result."""
        adapted: list[Message] = []
        waiting: dict[object, Message] = {}
        for message in messages:
            if len(calls := message.get("tool_calls", ())) > 1:
                adapted += waiting.values()
                waiting = {}
                for place, call in enumerate(calls):
                    turn = {"role": "assistant", "content": ""} if place else message
                    key = call.get("id", place)
                    waiting[place if key in waiting else key] = turn | {"tool_calls": [call]}
                continue
            if waiting and message["role"] == "tool":
                key = message.get("tool_call_id")
                adapted.append(waiting.pop(key if key in waiting else next(iter(waiting))))
            else:
                adapted += waiting.values()
                waiting = {}
            adapted.append(message)
        return [*adapted, *waiting.values()]
