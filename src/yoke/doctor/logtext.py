"""Turns a log, however it was saved or pasted, into windows of plain text."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from yoke.causes.cause import END

WINDOW = 1 << 20  # characters
_OVERLAP = 4096  # more than any phrase spans, so each lies whole in some window
_BEFORE, _AFTER = 120, 280  # how much of a long line is quoted around a match

# A colour's escape character is often lost or spelled out on the way, so the rest must do to know it by.
_SPELLED_ESCAPES = ("\\x1b", "\\u001b", "\\033", "#033", "^[", "ESC")
_TERMINAL_CODE = re.compile(r"\[(?:[0-9;]{1,24}m|(?<=\x1b\[)[0-9;?]{0,24}[A-Za-z])")
_ESCAPED_BREAK = re.compile(r"\\[nr]")
# In a log that is all one line, the message ends where the next record starts.
_WORKAROUND = re.compile(r"Worked\s+around\s+[a-z0-9\s-]{1,40}:")
_RECORD_END = re.compile(r"[\r\n]|\d\d:\d\d:\d\d [A-Z]{4}|yoke: error|Traceback")


class Line(NamedTuple):
    number: int
    text: str  # printable, and of bounded length


class Window(NamedTuple):
    text: str
    first_line: int
    fresh_start: bool  # Yoke got past everything before this text

    def line_at(self, offset: int) -> Line:
        """The line that holds the character at `offset`."""
        before = re.split(r"[\r\n]", self.text[max(0, offset - _BEFORE) : offset])[-1]
        after = re.split(r"[\r\n]", self.text[offset : offset + _AFTER])[0]
        text = "..." * (len(before) == _BEFORE) + before + after + "..." * (len(after) == _AFTER)
        shown = "".join(character for character in " ".join(text.split()) if character.isprintable())
        return Line(self.first_line + self.text.count("\n", 0, offset), shown)


def windows(stream: BinaryIO) -> Iterator[Window]:
    """Overlapping stretches of the log. The last one ends in `END`."""
    text, line = "", 1
    for block in _blocks(stream):
        line += text.count("\n", 0, -_OVERLAP)
        text = _plain(text[-_OVERLAP:] + block)
        start = _after_workarounds(text)
        line += text.count("\n", 0, start)
        text = text[start:]
        yield Window(text, line, fresh_start=start > 0)


def _blocks(stream: BinaryIO) -> Iterator[str]:
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    wide = buffered.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    reader = io.TextIOWrapper(buffered, "utf-16" if wide else "utf-8-sig", errors="replace", newline="\n")
    try:
        while block := reader.read(WINDOW) + reader.readline(_OVERLAP):
            yield block
    finally:
        reader.detach().detach()  # or the wrappers would close the caller's stream
    yield "\n" + END


def _plain(text: str) -> str:
    """An escaped line break becomes a carriage return, which ends a quote and leaves line numbers true."""
    for spelling in _SPELLED_ESCAPES:
        if spelling[0] in text:  # one character is far quicker to rule out
            text = text.replace(spelling + "[", "\x1b[")
    return _ESCAPED_BREAK.sub("\r", _TERMINAL_CODE.sub("", text).replace("\x1b", ""))


def _after_workarounds(text: str) -> int:
    """Where the last `Worked around` record ends, or 0."""
    start = max((match.end() for match in _WORKAROUND.finditer(text)), default=0)
    if not start:
        return 0
    end = _RECORD_END.search(text, start)
    return end.start() if end else len(text)
