"""One choice's text, taken apart as it arrives."""

from collections.abc import Iterator

from yoke.frontend.replies.format import Format
from yoke.frontend.replies.pieces import Piece, Pieces
from yoke.frontend.replies.reasoning import Reasoning
from yoke.frontend.replies.scanner import Scanner, Wait, discard
from yoke.frontend.replies.tools import Tools


class Reader:
    """A whole reply is a stream of one piece, so the two cannot differ."""

    def __init__(self, reasoning: Reasoning | None, calls: Format, tools: Tools) -> None:
        self._scan = Scanner()
        self._out = Pieces(tools.parallel)
        self.reasoned = False
        self._in_reasoning = False
        self._parser: Iterator[None] = self._parse(reasoning, calls, tools)

    @property
    def called(self) -> bool:
        """Whether there are tool calls, and the last is complete."""
        return self._out.calls > 0 and not self._out.in_call

    def read(self, text: str, finish_reason: str | None = None, stop_reason: object = None) -> list[Piece]:
        self._scan.feed(text)
        next(self._parser, None)
        if finish_reason:
            # What a reply that was cut short still holds is the beginning of markup, and is never shown.
            if finish_reason == "stop" and (stop_reason is None or not self._out.in_call):
                self._scan.end()
                next(self._parser, None)
            if self._scan.settled and not self._in_reasoning:
                self._out.end()
        return self._out.take()

    def _parse(self, reasoning: Reasoning | None, calls: Format, tools: Tools) -> Wait[None]:
        scan, out = self._scan, self._out
        if reasoning:
            spaces = yield from scan.spaces()
            if (yield from scan.take(reasoning.start)) or reasoning.opened:
                self.reasoned = self._in_reasoning = True
                yield from scan.spaces()
                yield from scan.until((reasoning.end,), out.reasoning if reasoning.shown else discard)
                yield from scan.spaces()
                out.drop_spaces()
                self._in_reasoning = False
            else:
                out.content(spaces)
        yield from calls.read(scan, out, tools) if tools.functions else scan.rest(out.content)
