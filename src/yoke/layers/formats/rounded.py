"""A plain weight, rounded to the nearest int8 or fp8 as it loads."""

import torch
from torch.nn.functional import pad

from yoke.layers.formats.stored import CODES, Block, Stored, cut
from yoke.shard import Span

_LARGEST = {"int8": 127, "fp8": 448}


class Rounded(Stored):
    def _open(self) -> None:
        self._weight = self.source.floats()

    def block(self, rows: Span) -> Block:
        # Whole groups are read, even where a shard holds part of one, so every plan runs the same model.
        size, held = self._group, self.source.held_inputs
        first, stop = held.start // size, -(-held.stop // size)
        stored = self._weight[cut(rows), first * size : stop * size]
        values = torch.zeros(len(rows), stop - first, size)
        values.flatten(1)[:, : stored.shape[1]] = stored
        scales = values.abs().amax(2) / _LARGEST[self.kind]
        values /= scales.clamp(min=torch.finfo().tiny)[..., None]
        codes = (values.round_() if self.kind == "int8" else values).to(CODES[self.kind]).flatten(1)
        return Block(
            codes[:, cut(held.plus(-first * size))], pad(scales, (first, self._group_count - stop)), None
        )
