"""Chooses how a weight lies in panels, and writes it so."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from yoke.backends.cpu import codec, fixed_point
from yoke.backends.cpu.arena import round_up
from yoke.backends.cpu.isa import ISA
from yoke.backends.cpu.simd import LANES, PANEL
from yoke.backends.cpu.team import Team
from yoke.backends.weights import Quantized, Weight

_STAGED = 1 << 20  # weights converted at a time, which bounds the memory that loading needs
_CODECS = {"int8": codec.UINT8, "int4": codec.UINT4, "fp8": codec.FLOAT8}


@dataclass(frozen=True)
class Layout:
    """A row of `columns` is cut into stretches, and a stretch into groups that have one scale."""

    codec: int
    columns: int
    depth: int
    group: int

    @classmethod
    def of(cls, weight: Weight) -> "Layout":
        if isinstance(weight, Quantized):
            number, columns, group = _CODECS[weight.kind], weight.codes.shape[1], weight.group
        else:
            number, columns, group = codec.INT16 if ISA.fixed_point else codec.BF16, *[weight.shape[1]] * 2
        most = codec.MAX_FLOAT_GROUP if number == codec.FLOAT8 else fixed_point.MAX_DEPTH
        if group >= columns:
            group = _even_cut(columns, most, LANES)
        elif group > most:
            group = math.gcd(group, most)
        return cls(number, round_up(columns, LANES), _even_cut(columns, fixed_point.MAX_DEPTH, group), group)

    @property
    def stretches(self) -> int:
        return max(1, -(-self.columns // self.depth))

    def words(self, columns: int) -> int:
        return codec.CODECS[self.codec].words(columns, self.group)


def _even_cut(size: int, most: int, unit: int) -> int:
    """The length of the fewest pieces of at most `most` that cover `size`, in whole units."""
    units = max(1, -(-size // unit))
    return -(-units // -(-units // (most // unit))) * unit


def pack(weight: Weight, outputs: range, layout: Layout, panels: NDArray[np.uint32], team: Team) -> None:
    """Write these rows of the weight into `panels` [panels, words]."""
    step = max(1, _STAGED // (PANEL * max(1, layout.columns)))
    target = torch.from_numpy(panels.view(np.int32)).view(len(panels), panels.shape[1] // PANEL, PANEL)
    for first in range(0, len(panels) if layout.columns else 0, step):
        some = outputs[first * PANEL : (first + step) * PANEL]
        rows = slice(some.start, some.stop)
        if isinstance(weight, Quantized):
            codes, headers = _quantized(weight, rows, layout)
        elif layout.codec == codec.INT16:
            codes, headers = _rounded(_padded(weight[rows], layout, torch.float32), layout, team)
        else:
            codes, headers = _padded(weight[rows], layout, torch.bfloat16).view(torch.int16), []
        records = codec.CODECS[layout.codec].pack(codes, headers, layout.group)
        target[first : first + step] = records[:, : target.shape[1]]


def _padded(rows: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    padded = torch.zeros(round_up(len(rows), PANEL), round_up(layout.columns, layout.group), dtype=dtype)
    padded[: len(rows), : rows.shape[1]] = rows
    return padded


def _rounded(rows: Tensor, layout: Layout, team: Team) -> tuple[Tensor, list[Tensor]]:
    count, columns = rows.shape
    codes, scales = torch.empty_like(rows, dtype=torch.int16), torch.empty(columns // layout.group, count)
    team.run(
        fixed_point.round_rows,
        -(-count // fixed_point.ROUNDED_ROWS),
        count=np.array([count]),
        x=rows.numpy(),
        x_stride=columns,
        inputs=columns,
        depth=layout.group,
        orders=None,
        ordered=False,
        matrices=None,
        rounded=codes.numpy().view(np.uint16),
        stride=columns,
        scales=scales.numpy(),
        most_rows=count,
    )
    return codes, [scales.T]


def _quantized(weight: Quantized, rows: slice, layout: Layout) -> tuple[Tensor, list[Tensor]]:
    """A padding column multiplies zero, and a padding output has a scale of zero."""
    sources = torch.arange(0, layout.columns, layout.group) // weight.group

    def by_group(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values[rows][:, sources], (0, 0, 0, -(rows.stop - rows.start) % PANEL))

    scales = by_group(weight.scales)
    if weight.kind == "fp8":
        e4m3 = _padded(weight.codes[rows].view(torch.uint8), layout, torch.uint8)
        codes, units = codec.to_small_floats(e4m3.view(len(e4m3), -1, layout.group))
        return codes.flatten(1), [scales * units]
    offset = 128 if weight.kind == "int8" else 0
    zeros = (torch.zeros_like(scales) if weight.zeros is None else by_group(weight.zeros)).short() + offset
    pairs = torch.stack([zeros, zeros], dim=2).view(torch.int32)[..., 0]
    return _padded(weight.codes[rows], layout, torch.int16) + offset, [scales, pairs]
