"""Random codes for --load-format dummy. They depend only on a projection's name and scheme."""

import torch
from torch import Tensor

from yoke.layers.checkpoint import seeded, shifted_rows
from yoke.layers.formats.stored import CODES, Block, Stored, cut
from yoke.shard import Span

_SPREAD = {"int4": 3, "int8": 40, "fp8": 100}  # of the codes


class Dummy(Stored):
    def _open(self) -> None:
        source, generator, spread = self.source, seeded(self.source.name), _SPREAD[self.kind]
        middle = 8 * (self.kind == "int4")

        def codes(count: int) -> Tensor:
            values = (spread * torch.randn(count, generator=generator)).round()
            return (values.clamp(-2 * spread, 2 * spread) + middle).to(CODES[self.kind])

        def scales(count: int) -> Tensor:
            return torch.rand(count, generator=generator).add_(0.5).div_(spread * source.inputs**0.5)

        def zeros(count: int) -> Tensor:
            reach = not self.scheme.symmetric
            return torch.randint(middle - reach, middle + reach + 1, (count,), generator=generator)

        self._codes = shifted_rows(codes, source.outputs, source.inputs)
        self._scales = shifted_rows(scales, source.outputs, self._group_count)
        self._zeros = shifted_rows(zeros, source.outputs, self._group_count)
        if self.scheme.act_order:
            # Projections with the same inputs have the same order, as they do in a real checkpoint.
            order = torch.randperm(source.inputs, generator=seeded(source.name.rpartition(".")[0]))
            self.groups = order[self._held] // self._group

    def block(self, rows: Span) -> Block:
        zeros = self._zeros[cut(rows)] if self.has_zeros else None
        return Block(self._codes[cut(rows), self._held], self._scales[cut(rows)], zeros)
