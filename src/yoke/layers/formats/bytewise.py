"""A byte for each weight: FP8 checkpoints, and the formats of compressed-tensors that pack nothing."""

import torch

from yoke.errors import StartError
from yoke.layers.formats.stored import CODES, SCALES, Block, Stored, cut
from yoke.shard import Span


class Bytewise(Stored):
    def _open(self) -> None:
        source = self.source
        if source.transposed:
            raise StartError(
                f"{source.name} is transposed, which is not supported in {self.kind}.", "model-unsupported"
            )
        self._codes = source.read("weight", (source.outputs, source.inputs), (CODES[self.kind],))
        # Despite its name, weight_scale_inv multiplies the codes too.
        suffix = "weight_scale_inv" if source.has("weight_scale_inv") else "weight_scale"
        self._scales = self._read_grid(suffix, SCALES)
        if self.has_zeros:
            self._zeros = self._read_grid("weight_zero_point", (torch.int8,))
        else:
            source.checkpoint.unread.discard(source.path("weight_zero_point"))
        self._read_groups("weight_g_idx")

    def block(self, rows: Span) -> Block:
        zeros = self._of_rows(self._zeros, rows) if self.has_zeros else None
        return Block(self._codes[cut(rows), self._held], self._of_rows(self._scales, rows), zeros)
