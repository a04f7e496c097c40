"""Guesses how a text goes on, from where it has been before."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_LENGTHS = (2, 4, 8)  # of the n-grams in the table
_SPAN = max(_LENGTHS)
_SLOTS = 8  # at least this many in the table for each token
_FEW = 32  # more new tokens than this are indexed with NumPy
# The chance that a match goes on for one more token, by the bit length of the match's length.
_FIRST_CHANCES = (0.0, 0.15, 0.25, 0.5, 0.75, 0.9)
_LONG_MATCH = 2 ** (len(_FIRST_CHANCES) - 2)
_LEARNING = 0.08


class Ngrams:
    """Follows the earlier passage that the text's end repeats. A token costs the same at any length.

    Every guess is checked against the next token, drafted or not, so the chances are learnt for free.
    """

    def __init__(self) -> None:
        self._table = array("i")  # by an n-gram's hash, the position after its last occurrence
        self._seen = _SPAN
        self._source = self._matched = 0  # the `matched` tokens before `source` are the text's last
        self._chances = list(_FIRST_CHANCES)

    def follow(self, tokens: list[int]) -> None:
        """Catch up with a text that only ever grows."""
        if len(tokens) * _SLOTS > len(self._table):
            self._table = array("i", [0]) * (2 * _SLOTS * len(tokens) + 1021)
            self._index(tokens, _SPAN, self._seen)
        if len(tokens) - self._seen > _FEW:
            self._index(tokens, self._seen, len(tokens) - 1)
            self._seen, self._source, self._matched = len(tokens) - 1, 0, 0
        while self._seen < len(tokens):
            self._seen += 1
            self._step(tokens, self._seen)

    def chances(self, most: int) -> Iterator[float]:
        """For each of the next tokens, the chance that the guess is right up to and with it."""
        chance = 1.0
        for matched in range(self._matched, self._matched + most):
            chance *= self._chances[min(matched, _LONG_MATCH).bit_length()]
            yield chance

    def guess(self, tokens: list[int], count: int) -> list[int]:
        """A passage that reaches the text's end is a loop, and repeats."""
        passage = tokens[self._source : self._source + count]
        return (passage * count)[:count]

    def _step(self, tokens: list[int], end: int) -> None:
        if self._source:  # it moves on after a miss too, since an edit often only swaps a token
            hit = tokens[self._source] == tokens[end - 1]
            if kind := min(self._matched, _LONG_MATCH).bit_length():
                self._chances[kind] += _LEARNING * (hit - self._chances[kind])
            self._source, self._matched = self._source + 1, self._matched + 1 if hit else 0
        table = self._table
        for slot in _slots(reversed(tokens[end - _SPAN : end]), len(table)):
            source, table[slot] = table[slot], end
            if self._matched < _LONG_MATCH and source not in (0, end, self._source):
                matched, most = 0, min(source, _LONG_MATCH)
                while matched < most and tokens[source - 1 - matched] == tokens[end - 1 - matched]:
                    matched += 1
                if matched > self._matched:
                    self._source, self._matched = source, matched

    def _index(self, tokens: list[int], start: int, stop: int) -> None:
        """Enter the n-grams that end after `start`, up to `stop`."""
        if stop > start:
            text, table = np.array(tokens[start + 1 - _SPAN : stop]), np.frombuffer(self._table, np.int32)
            for slots in _slots(
                (text[_SPAN - 1 - back : len(text) - back] for back in range(_SPAN)), len(table)
            ):
                table[slots] = np.arange(start + 1, stop + 1)


def _slots(backwards: Iterable[Any], size: int) -> Iterator[Any]:
    """Of the n-grams that end with these tokens, the last first. Each may be an array, for many ends."""
    slot = 1
    for length, token in enumerate(backwards, 1):
        slot = (slot * 1_000_003 + token) % size
        if length in _LENGTHS:
            yield slot
