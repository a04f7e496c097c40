"""AWQ's GEMM layout: 4 bits, packed along the outputs."""

from torch import Tensor

from yoke.layers.formats.stored import WORDS, Block, Stored, as_bytes, cut, nibbles
from yoke.shard import Span


class Awq(Stored):
    def _open(self) -> None:
        source, words = self.source, self._words(self.source.outputs)
        self._codes = source.read("qweight", (source.inputs, words), WORDS)
        self._zeros = source.read("qzeros", (self._group_count, words), WORDS)
        self._scales = source.read("scales", (self._group_count, source.outputs))

    def block(self, rows: Span) -> Block:
        codes = self._outputs(self._codes[self._held], rows)
        return Block(codes, self._scales[:, cut(rows)].T, self._outputs(self._zeros, rows))

    def _outputs(self, words: Tensor, rows: Span) -> Tensor:
        """[rows, len(words)]. From its low bits up, a word has the outputs 0, 2, 4, 6, 1, 3, 5, 7."""
        first, count = rows.start // 8, len(words)
        codes = nibbles(as_bytes(words[:, first : self._words(rows.stop)].T)).view(-1, count, 2, 4)
        return codes.permute(0, 3, 2, 1).reshape(-1, count)[cut(rows.plus(-8 * first))]
