"""GPTQ: 4 or 8 bits, with codes packed along the inputs and zeros along the outputs."""

from yoke.layers.formats.stored import WORDS, Block, Stored, cut
from yoke.shard import Span


class Gptq(Stored):
    def _open(self) -> None:
        source = self.source
        self._codes = source.read("qweight", (self._words(source.inputs), source.outputs), WORDS)
        self._scales = source.read("scales", (self._group_count, source.outputs))
        self._zeros = source.read("qzeros", (self._group_count, self._words(source.outputs)), WORDS)
        if self.scheme.container == "gptq":
            # The first version stores each zero less one. GPTQModel subtracts from the whole word, so a
            # zero of 0 borrows from its neighbour, and adding to the whole word pays that back.
            self._zeros = self._zeros + (0x11111111 if self._bits == 4 else 0x01010101)
        # Symmetric bytes have the zero 128, which unpacking lowers to 0.
        self.has_zeros = self.has_zeros or bool((self._zeros != 0x80808080 - 2**32).any())
        self._read_groups("g_idx")

    def block(self, rows: Span) -> Block:
        codes = self._unpack(self._codes[:, cut(rows)], self.source.held_inputs, dim=0)
        zeros = self._unpack(self._zeros, rows).T if self.has_zeros else None
        return Block(codes, self._scales[:, cut(rows)].T, zeros)
