"""Hermes and Qwen: `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`."""

import re
from typing import Any

from yoke.frontend.replies import json_call
from yoke.frontend.replies.format import Fixed, Format
from yoke.frontend.replies.pieces import Pieces
from yoke.frontend.replies.scanner import Scanner, Wait
from yoke.frontend.replies.tools import Function, Tools

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Format):
    OPENINGS = (OPEN,)
    MARKERS = (OPEN, CLOSE)
    FRAME = ("\n", f"\n{CLOSE}\n{OPEN}\n", f"\n{CLOSE}")
    RULES = json_call.RULES

    def fits(self, template: str) -> bool:
        return OPEN in template and bool(re.search(r'\{\\?"name\\?":', template))

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{OPEN}\n{json_call.spell(name, arguments)}\n{CLOSE}"

    def grammar(self, function: Function, fixed: Fixed) -> str:
        return json_call.grammar(function, fixed)

    def read_calls(self, scan: Scanner, out: Pieces, tools: Tools) -> Wait[None]:
        calls = out.calls
        yield from scan.take(OPEN)
        while (yield from json_call.read(scan, out)):  # some models put all their calls in one tag
            yield from scan.token(",")
        if out.calls == calls:
            return
        rest: list[str] = []
        if (yield from scan.before(self.MARKERS, rest.append)) == CLOSE:
            yield from scan.take(CLOSE)
        elif text := "".join(rest).lstrip("}]"):  # the tag was never closed, so this may be prose
            out.content(f"\n{text.lstrip()}")
