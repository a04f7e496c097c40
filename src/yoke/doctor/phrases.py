"""Finds the table's phrases in text, in time linear in its length.

Matching is done on text squeezed of all spaces and line breaks, so it does not matter where a terminal
wrapped a line or a chat joined two. Searching for each of a thousand wordings would be slow, but between
its numbers a log says the same few things over and over. So the distinct runs of letters are gathered
first, and a wording is searched for only if its own runs are among them.
"""

import bisect
import functools
import itertools
import re
import string
from collections.abc import Callable, Iterator
from typing import NamedTuple

_GAP = 160  # the most characters that `...` stands for, spaces not counted
_KEY = 32  # the most letters of a run that are looked up

# Characters beyond ASCII are encoded as `?`. They go too, for they are curly quotes and odd spaces.
_IGNORED = bytes(range(32)) + b" \"'`\\?"
_ONLY_LETTERS = bytes(code if chr(code) in string.ascii_letters else ord(" ") for code in range(256))


class _Wording(NamedTuple):
    keys: list[bytes]  # its runs of letters, the longest first
    pattern: bytes
    keeps_case: bool


class Haystack:
    def __init__(self, text: str) -> None:
        self._text = text.encode("ascii", "replace")
        self._exact = _squeeze(self._text)
        self._folded = self._exact.lower()
        # Long runs are cut up, since they may repeat within themselves. Any key lies whole in some piece.
        pieces = {
            run[start : start + 4 * _KEY]
            for run in set(_runs(self._folded))
            for start in range(0, len(run), 3 * _KEY)
        }
        self._has: Callable[[bytes], bool] = functools.cache(b" ".join(pieces).__contains__)

    def find(self, phrase: str) -> int | None:
        """The offset in the text at which the phrase first starts."""
        first = min(self._starts(phrase), default=None)
        if first is None:
            return None
        offsets = range(len(self._text))
        return bisect.bisect(offsets, first, key=lambda offset: len(_squeeze(self._text[: offset + 1])))

    def _starts(self, phrase: str) -> Iterator[int]:
        for wording in _wordings(phrase):
            squeezed = self._exact if wording.keeps_case else self._folded
            if all(map(self._has, wording.keys)) and (match := re.search(wording.pattern, squeezed)):
                yield match.start()


def spell_out(phrase: str) -> list[str]:
    """The phrase with each choice of its `{this|that}` made."""
    parts = re.split(r"\{(.*?)\}", phrase)
    choices = [part.split("|") if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(chosen) for chosen in itertools.product(*choices)]


@functools.cache
def _wordings(phrase: str) -> list[_Wording]:
    return [_compile(wording.encode("ascii")) for wording in spell_out(phrase)]


def _compile(wording: bytes) -> _Wording:
    keeps_case = b" " not in wording
    pieces = re.split(rb"(\.\.\.|#)", wording if keeps_case else wording.lower())
    marks = {b"...": b".{0,%d}?" % _GAP, b"#": rb"\d{1,20}"}
    pattern = b"".join(marks.get(piece) or re.escape(_squeeze(piece)) for piece in pieces)
    runs = sorted(_runs(_squeeze(wording).lower()), key=len, reverse=True)
    return _Wording([run[:_KEY] for run in runs], pattern, keeps_case)


def _squeeze(text: bytes) -> bytes:
    return text.translate(None, _IGNORED)


def _runs(text: bytes) -> list[bytes]:
    return text.translate(_ONLY_LETTERS).split()
