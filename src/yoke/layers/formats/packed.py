"""compressed-tensors' pack-quantized: 4 or 8 bits, packed along the inputs, and zeros along the outputs."""

import torch
from torch import Tensor

from yoke.errors import CheckpointError
from yoke.layers.formats.stored import SCALES, WORDS, Block, Stored, cut
from yoke.shard import Span


class Packed(Stored):
    def _open(self) -> None:
        source, shape = self.source, [self.source.outputs, self.source.inputs]
        if (stored := source.read("weight_shape", (2,), (torch.int64, torch.int32)).tolist()) != shape:
            raise CheckpointError(f"{source.name} has the shape {stored}, but config.json implies {shape}.")
        self._codes = source.read("weight_packed", (source.outputs, self._words(source.inputs)), WORDS)
        self._scales = self._read_grid("weight_scale", SCALES)
        self._read_groups("weight_g_idx")
        if self.scheme.symmetric:
            source.checkpoint.unread.discard(source.path("weight_zero_point"))
            self._zeros = torch.zeros((), dtype=torch.int8).expand(self._scales.shape)
        elif source.checkpoint.entry(source.path("weight_zero_point")).dtype in WORDS:
            words = self._words(source.outputs)
            self._zeros = source.read("weight_zero_point", (words, self._group_count), WORDS)
        else:
            self._zeros = self._read_grid("weight_zero_point", (torch.int8,))

    def block(self, rows: Span) -> Block:
        codes = self._unpack(self._codes[cut(rows)], self.source.held_inputs)
        return Block(codes, self._of_rows(self._scales, rows), self._zeros_of(rows))

    def _zeros_of(self, rows: Span) -> Tensor | None:
        if self._zeros.dtype in WORDS:
            return self._unpack(self._zeros, rows, dim=0).T
        # These are signed, and so are unpacked bytes, but 4 bits are left as they were packed: raised by 8.
        return self._of_rows(self._zeros, rows).short() + 8 * (self._bits == 4) if self.has_zeros else None
