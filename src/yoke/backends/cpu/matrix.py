"""Weight matrices, packed once into the panels that the micro-kernel reads."""

from dataclasses import dataclass

import numpy as np
import torch

from yoke.backends.batch import IMAGE, Indices
from yoke.backends.cpu import fixed_point
from yoke.backends.cpu.arena import Arena, round_up
from yoke.backends.cpu.codec import BF16, STREAMS
from yoke.backends.cpu.jit import Floats, Ints, Words, as_halves, as_words
from yoke.backends.cpu.packing import Panels
from yoke.backends.cpu.product import BLOCK_ROWS, product
from yoke.backends.cpu.simd import LANES, PANEL
from yoke.backends.cpu.tape import Buffer, Jobs, Kernel, Tape
from yoke.backends.cpu.team import Team
from yoke.backends.cpu.tile import EXPANDED_APART, expand
from yoke.backends.weights import Quantized, Weight

_SHARES = 2  # of the panels, for each thread


@dataclass(frozen=True)
class Blocks:
    """Which rows meet which matrix of a stack. A kernel writes it anew in each step."""

    table: Indices  # [blocks, product.BLOCK]
    count: Indices
    matrices: Indices  # [rows]


class PackedMatrix:
    """A matrix, or a stack of `count` that have the shape and format of the first."""

    def __init__(
        self, weight: Weight, bias: torch.Tensor | None, parts: int, arena: Arena, team: Team, count: int = 1
    ) -> None:
        self._team, self._panels = team, Panels(weight, count, parts, arena)
        self.outputs, self.inputs, self.nbytes = self._panels.outputs, weight.shape[1], self._panels.nbytes
        self._layout, self._count, panels = self._panels.layout, count, self._panels.count
        self._bias = arena.zeros((panels, parts, PANEL), np.float32)
        self._orders: Indices | None = None
        if bias is not None:
            padded = torch.nn.functional.pad(
                bias.float().view(parts, self.outputs), (0, panels * PANEL - self.outputs)
            )
            self._bias[...] = padded.view(parts, panels, PANEL).transpose(0, 1).numpy()
        self.put(0, weight)

    def put(self, index: int, weight: Weight) -> None:
        assert weight.shape[1] == self.inputs
        self._panels.put(index, weight, self._team)
        if isinstance(weight, Quantized) and weight.order is not None:
            assert (weight.order < self.inputs).all()
            if self._orders is None:
                columns = np.arange(self._layout.columns)
                self._orders = np.tile(np.where(columns < self.inputs, columns, -1), (self._count, 1))
            self._orders[index, : len(weight.order)] = weight.order

    def multiply(self, tape: Tape, x: Buffer, y: Buffer, ending: int, blocks: Blocks | None = None) -> None:
        assert x.width == self.inputs and y.width == self.outputs and len(x.array) <= len(y.array)
        layout, scales = self._layout, None
        if layout.codec != BF16:
            x, scales = self._round(tape, x, blocks)
        shares = min(self._panels.count, self._team.size * _SHARES if self._team.size > 1 else 1)
        tape.call(
            product,
            Jobs(blocks.count, times=shares) if blocks else Jobs(x.count, BLOCK_ROWS, shares),
            count=x.count,
            blocks=blocks and blocks.table,
            listed=blocks is not None,
            x=x.array.view(np.uint16),
            x_stride=x.stride,
            x_scales=scales and scales.array,
            most_rows=scales and scales.stride,
            **self._panels.arguments,
            panel_count=self._panels.count,
            parts=self._panels.parts,
            bias=self._bias,
            depth=layout.depth,
            shares=shares,
            ending=ending,
            y=y.array.view(np.float32),
            y_stride=y.stride,
        )

    def look_up(
        self, tape: Tape, tokens: Indices, first_token: int, scale: float, features: Buffer, y: Buffer
    ) -> None:
        """Each token's row, or zeros if it is not here. A tied embedding thus needs no copy of its own."""
        assert y.width == self.inputs and y.stride == features.stride
        assert self._panels.parts == 1 and self._orders is None
        tape.call(
            _look_up,
            Jobs(y.count),
            tokens=tokens,
            first_token=first_token,
            held=self.outputs,
            **self._panels.arguments,
            scale=np.array([scale], np.float32),
            features=features.array,
            y=y.array,
            width=y.width,
            stride=y.stride,
        )

    def _round(self, tape: Tape, x: Buffer, blocks: Blocks | None) -> tuple[Buffer, Buffer]:
        layout, rows = self._layout, len(x.array)
        rounded = tape.like(x, layout.columns, np.uint16)
        scales = tape.buffer(layout.stretches, rows, np.float32, x.count)
        tape.call(
            fixed_point.round_rows,
            Jobs(x.count, fixed_point.ROUNDED_ROWS),
            count=x.count,
            x=x.array,
            x_stride=x.stride,
            width=round_up(x.width, LANES),
            inputs=layout.columns,
            depth=layout.depth,
            orders=self._orders,
            ordered=self._orders is not None,
            matrices=blocks.matrices if blocks else np.zeros(rows, np.int64),
            rounded=rounded.array,
            stride=rounded.stride,
            scales=scales.array,
            most_rows=scales.stride,
        )
        return rounded, scales


@Kernel
def _look_up(
    job: int,
    scratch: Floats,
    tokens: Ints,
    first_token: int,
    held: int,
    codec: int,
    codes: Words,
    apart: int,
    pace: int,
    scales: Floats,
    zeros: Words,
    zeros_stride: int,
    inputs: int,
    group: int,
    scale: Floats,
    features: Floats,
    y: Floats,
    width: int,
    stride: int,
) -> None:
    row, token = y + job * stride, tokens[job] - first_token
    for i in range(stride):
        row[i] = features[job * stride + i] if tokens[job] == IMAGE else 0
    if not 0 <= token < held:
        return
    panel, lane = divmod(token, PANEL)
    for start in range(0, inputs, group):
        weights, count = codes + (panel * inputs + start) // LANES * pace, min(group, inputs - start)
        index = panel * -(-inputs // group) + start // group
        if codec != BF16:
            expand(
                codec,
                weights,
                apart,
                zeros + index * zeros_stride,
                0,
                count // 2,
                group // 2,
                as_words(scratch),
            )
        for i in range(min(count, width - start)):
            if codec == BF16:
                as_words(scratch)[0] = as_halves(weights + (i // 2 * PANEL + lane))[i % 2] << 16
                row[start + i] = scratch[0] * scale[0]
            else:
                step, stream = divmod(i // 2, STREAMS)
                number = np.int16(as_halves(scratch + (stream * EXPANDED_APART + step * PANEL + lane))[i % 2])
                row[start + i] = number * scales[index * PANEL + lane] * scale[0]
