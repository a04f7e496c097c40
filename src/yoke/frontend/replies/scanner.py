"""Text that arrives in pieces, read by generators that pause whenever they need more of it."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
Wait = Generator[None, None, Result]
Write = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S|\Z")
_IN_STRING = ('"', "\\")
_IN_JSON = ('"', "{", "[", "}", "]", ",", "<")


class Scanner:
    """No result depends on where the pieces were cut. Only the beginning of a marker is ever read twice."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._tape: list[str] | None = None

    @property
    def settled(self) -> bool:
        """Whether no text is waiting to be told from markup."""
        return self._at == len(self._text) and not self._tape

    def feed(self, piece: str) -> None:
        self._text, self._at = self._text[self._at :] + piece, 0

    def end(self) -> None:
        """From here on, nothing waits."""
        self._ended = True

    def record(self) -> None:
        self._tape = []

    def recorded(self) -> str:
        """What was consumed since `record`."""
        tape, self._tape = self._tape, None
        return "".join(tape or ())

    def before(self, markers: tuple[str, ...], write: Write) -> Wait[str]:
        """Write the text before the first marker, and return that, unconsumed. At the end it is empty."""
        search = _pattern(markers).search
        while True:
            match = search(self._text, self._at)
            assert match
            if match[1]:
                write(self._consume(match.start()))
                return match[1]
            write(self._consume(len(self._text) if self._ended else match.start()))
            if self._ended:
                return ""
            yield

    def until(self, markers: tuple[str, ...], write: Write) -> Wait[str]:
        """As `before`, and consume the marker."""
        marker = yield from self.before(markers, write)
        return self._consume(self._at + len(marker))

    def rest(self, write: Write) -> Wait[None]:
        while True:
            write(self._consume(len(self._text)))
            if self._ended:
                return
            yield

    def peek(self) -> Wait[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, *markers: str) -> Wait[str]:
        """Consume the marker that comes next, if any does."""
        while match := _pattern(markers).match(self._text, self._at):
            if match[1]:
                return self._consume(match.end())
            if self._ended:
                break
            yield
        return ""

    def spaces(self) -> Wait[str]:
        spaces = []
        while (yield from self.peek()).isspace():
            match = _NOT_SPACE.search(self._text, self._at)
            assert match
            spaces.append(self._consume(match.start()))
        return "".join(spaces)

    def token(self, *markers: str) -> Wait[str]:
        """As `take`, after any spaces."""
        yield from self.spaces()
        return (yield from self.take(*markers))

    def json(self, write: Write) -> Wait[None]:
        """Write one JSON value, unchecked. If its brackets do not close, the next tag ends it."""
        yield from self.spaces()
        depth = 0
        while (mark := (yield from self.before(_IN_JSON, write))) not in ("", "<"):
            if not depth and mark in "}],":
                return
            write(self._consume(self._at + 1))
            if mark == '"':
                yield from self._string(write)
            depth += (mark in "{[") - (mark in "}]")
            if not depth:
                return

    def _string(self, write: Write) -> Wait[None]:
        while (mark := (yield from self.until(_IN_STRING, write))) == "\\":
            escaped = yield from self.peek()
            write(mark + self._consume(self._at + len(escaped)))
        write(mark)

    def _consume(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if text and self._tape is not None:
            self._tape.append(text)
        return text


def discard(text: str) -> None:
    pass


@cache
def _pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a marker, as group 1, or else the beginning of one at the end of the text."""
    beginnings = {marker[:length] for marker in markers for length in range(len(marker))}
    whole, partial = ("|".join(map(re.escape, texts)) for texts in (markers, beginnings))
    initials = re.escape("".join({marker[0] for marker in markers}))  # so that plain text is passed quickly
    return re.compile(rf"(?![^{initials}])(?:({whole})|(?:{partial})\Z)")
