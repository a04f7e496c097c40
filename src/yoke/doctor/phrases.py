"""Finds the table's phrases in text, in time linear in its length.

Matching is done on text squeezed of all spaces and line breaks, so it does not matter where a terminal
wrapped a line or a chat joined two. Searching for each of a thousand wordings would be slow, but a log
says the same few words over and over: a wording is searched for only if the text has all its words.
"""

import bisect
import functools
import itertools
import re
import string
from collections.abc import Callable, Iterator
from typing import NamedTuple

_GAP = 160  # the most characters that `...` stands for, spaces not counted

_CONTROLS = bytes(range(32)).replace(b"\t", b"")
_IGNORED = _CONTROLS + b" \t\"'`\\"
_LETTERS = bytes(ord(c.lower() if c in string.ascii_letters else " ") for c in map(chr, range(256)))


class _Wording(NamedTuple):
    words: list[bytes]
    longest: bytes  # of its literal stretches, for which a plain search is quicker than the pattern's
    pattern: bytes
    keeps_case: bool


class Haystack:
    def __init__(self, text: str) -> None:
        self._text = text.encode("ascii", "replace")
        self._exact = _squeeze(self._text)
        self._folded = self._exact.lower()
        vocabulary = b" ".join(set(_words(self._text)))
        # A part of a word will do, since the words on both sides of a line break have run together.
        self._has_word: Callable[[bytes], bool] = functools.cache(vocabulary.__contains__)

    def find(self, phrase: str) -> int | None:
        """The offset in the text at which the phrase first starts."""
        first = min(self._starts(phrase), default=None)
        if first is None:
            return None
        return bisect.bisect(
            range(len(self._text)), first, key=lambda at: len(_squeeze(self._text[: at + 1]))
        )

    def _starts(self, phrase: str) -> Iterator[int]:
        for wording in _wordings(phrase):
            squeezed = self._exact if wording.keeps_case else self._folded
            possible = all(map(self._has_word, wording.words)) and wording.longest in squeezed
            if possible and (match := re.search(wording.pattern, squeezed)):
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
    return _Wording(
        words=sorted(_words(wording), key=len, reverse=True),
        longest=max(map(_squeeze, pieces[::2]), key=len),
        pattern=b"".join(marks.get(piece) or re.escape(_squeeze(piece)) for piece in pieces),
        keeps_case=keeps_case,
    )


def _squeeze(text: bytes) -> bytes:
    """Characters beyond ASCII have become `?`. They go too, for they are curly quotes and odd spaces."""
    return text.translate(None, _IGNORED + b"?")


def _words(text: bytes) -> list[bytes]:
    return text.translate(_LETTERS, _CONTROLS).split()
