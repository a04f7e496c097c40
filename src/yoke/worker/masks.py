"""Which tokens a row may draw. A mask has a bit for each token, the lowest bit of a byte first."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from yoke.protocol import Admission


class Restrictions:
    """A row's allowed tokens, bad words and `min_tokens`, and how they combine with a grammar's masks."""

    def __init__(self, admission: Admission, vocab_size: int) -> None:
        sampler = self._sampler = admission.sampler
        self._prompt_length, self._size = admission.prompt_length, -(-vocab_size // 16) * 2
        self._allowed = b"" if sampler.allowed_tokens is None else self._pack(sampler.allowed_tokens)
        self._stops = int.from_bytes(self._pack(sampler.stop_tokens))
        self._endings: dict[tuple[int, ...], list[int]] = {}  # of bad words, by the rest of the word
        for word in sampler.bad_words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lengths = {len(rest) for rest in self._endings}
        self._guided = admission.guided

    def mask(self, grammar: bytes | None) -> bytes:
        """Empty if it allows every token."""
        if grammar is None:
            return self._allowed
        grammar = grammar[: self._size].ljust(self._size, b"\0")
        if not self._allowed:
            return grammar
        return (int.from_bytes(grammar) & int.from_bytes(self._allowed)).to_bytes(self._size)

    def bans(self, tokens: Sequence[int], position: int, mask: bytes) -> Iterator[int]:
        written = position - self._prompt_length
        for length in self._lengths:
            if length <= written:
                yield from self._endings.get(tuple(tokens[position - length : position]), ())
        # A grammar that can only end outranks `min_tokens`.
        if written < self._sampler.min_tokens and (not self._guided or int.from_bytes(mask) & ~self._stops):
            yield from self._sampler.stop_tokens

    def _pack(self, tokens: Iterable[int]) -> bytes:
        bits = np.zeros(8 * self._size, bool)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").tobytes()
