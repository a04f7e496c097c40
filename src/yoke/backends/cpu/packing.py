"""Chooses how a weight lies in panels, and writes it so."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from yoke.backends.cpu import codec, fixed_point
from yoke.backends.cpu.arena import Arena, round_up
from yoke.backends.cpu.isa import ISA
from yoke.backends.cpu.simd import LANES, PANEL
from yoke.backends.cpu.team import Team
from yoke.backends.weights import Quantized, Weight

_STAGED = 1 << 19  # weights converted at a time, which bounds the memory that loading needs
_PAGE, _STAGGER = 1024, 256  # words: streams start at different places of a page, so in different cache sets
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
        if number == codec.UINT4 and group < columns and group % (2 * codec.CODECS[number].step):
            number = codec.UINT8
        unit = max(LANES, 2 * codec.CODECS[number].step)
        most = codec.MAX_FLOAT_GROUP if number == codec.FLOAT8 else fixed_point.MAX_DEPTH
        if group >= columns:
            group = _even_cut(columns, most, unit)
        elif group > most:
            group = math.gcd(group, most)
        return cls(number, round_up(columns, unit), _even_cut(columns, fixed_point.MAX_DEPTH, group), group)

    @property
    def stretches(self) -> int:
        return max(1, -(-self.columns // self.depth))


class Panels:
    """The memory of `count` matrices of one layout. `product` gives the shapes."""

    def __init__(self, weight: Weight, count: int, parts: int, arena: Arena) -> None:
        layout = self.layout = Layout.of(weight)
        form = codec.CODECS[layout.codec]
        self.outputs = weight.shape[0] // parts
        self.count, self.parts = -(-self.outputs // PANEL), parts
        each, groups = (count, self.count, parts), -(-layout.columns // layout.group)
        self.scales = arena.zeros((*each, 0 if layout.codec == codec.BF16 else groups, PANEL), np.float32)
        varied = isinstance(weight, Quantized) and weight.zeros is not None
        self.zeros = arena.zeros(self.scales.shape if varied else (PANEL,), np.uint32)
        self.zeros.view(np.int16)[...] = _offset(weight)
        shape = (*each, layout.columns // 2 // form.step, PANEL)
        size = math.prod(shape)
        self._streams = arena.zeros((form.streams, size + (_STAGGER - size) % _PAGE), np.uint32)
        self.codes = self._streams[:, :size].reshape(form.streams, *shape)
        self.nbytes = self.scales.nbytes + self.zeros.nbytes + self.codes.nbytes
        self.arguments = {
            "codec": layout.codec,
            "codes": self._streams,
            "apart": self._streams.shape[1],
            "pace": PANEL * LANES // 2 // form.step,
            "scales": self.scales,
            "zeros": self.zeros,
            "zeros_stride": PANEL * varied,
            "inputs": layout.columns,
            "group": layout.group,
        }

    def put(self, index: int, weight: Weight, team: Team) -> None:
        layout = self.layout
        assert Layout.of(weight) == layout and weight.shape[0] == self.outputs * self.parts
        step = max(1, _STAGED // (PANEL * max(1, layout.columns)))
        firsts = range(0, self.count if layout.columns else 0, step)
        for part, first in itertools.product(range(self.parts), firsts):
            outputs = range(part * self.outputs, (part + 1) * self.outputs)
            some = outputs[first * PANEL : (first + step) * PANEL]
            rows, place = slice(some.start, some.stop), (index, slice(first, first + step), part)
            if isinstance(weight, Quantized):
                codes, scales, zeros = _quantized(weight, rows, layout)
                if zeros is not None:
                    self.zeros[place] = _by_panel(zeros.long() & 0xFFFF) * 0x10001
            elif layout.codec == codec.INT16:
                codes, scales = _rounded(_padded(weight[rows], layout, torch.float32), layout, team)
            else:
                codes = _padded(weight[rows], layout, torch.bfloat16).view(torch.int16)
            if layout.codec != codec.BF16:
                self.scales[place] = _by_panel(scales)
            words = codec.CODECS[layout.codec].pack(codes[:, : layout.columns])
            torch.from_numpy(self.codes.view(np.int32))[:, *place] = words


def _by_panel(values: Tensor) -> NDArray[Any]:
    """From [outputs, groups] to [panels, groups, PANEL]."""
    return values.unflatten(0, (-1, PANEL)).transpose(1, 2).numpy()


def _offset(weight: Weight) -> int:
    """What makes the codes unsigned."""
    return 128 if isinstance(weight, Quantized) and weight.kind == "int8" else 0


def _even_cut(size: int, most: int, unit: int) -> int:
    """The length of the fewest pieces of at most `most` that cover `size`, in whole units."""
    units = max(1, -(-size // unit))
    return -(-units // -(-units // (most // unit))) * unit


def _padded(rows: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    shape = round_up(len(rows), PANEL), round_up(layout.columns, layout.group)
    if rows.shape == shape:
        return rows.to(dtype).contiguous()
    padded = torch.zeros(shape, dtype=dtype)
    padded[: len(rows), : rows.shape[1]] = rows
    return padded


def _rounded(rows: Tensor, layout: Layout, team: Team) -> tuple[Tensor, Tensor]:
    count, columns = rows.shape
    codes, scales = torch.empty_like(rows, dtype=torch.int16), torch.empty(columns // layout.group, count)
    team.run(
        fixed_point.round_rows,
        -(-count // fixed_point.ROUNDED_ROWS),
        count=np.array([count]),
        x=rows.numpy(),
        x_stride=columns,
        width=columns,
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
    return codes, scales.T


def _quantized(weight: Quantized, rows: slice, layout: Layout) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, scales and zeros. A padding column multiplies zero, and a padding output has a scale of zero."""
    sources = torch.arange(0, layout.columns, layout.group) // weight.group

    def by_group(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values[rows][:, sources], (0, 0, 0, -(rows.stop - rows.start) % PANEL))

    scales = by_group(weight.scales)
    if weight.kind == "fp8":
        e4m3 = _padded(weight.codes[rows].view(torch.uint8), layout, torch.uint8)
        codes, units = codec.to_small_floats(e4m3.view(len(e4m3), -1, layout.group))
        return codes.flatten(1), scales * units, None
    zeros = None if weight.zeros is None else by_group(weight.zeros) + _offset(weight)
    return _padded(weight.codes[rows], layout, torch.int16) + _offset(weight), scales, zeros
