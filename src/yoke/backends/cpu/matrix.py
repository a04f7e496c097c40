"""A weight matrix, packed once into the panels that the micro-kernel reads."""

import numpy as np
import torch

from yoke.backends.batch import Indices
from yoke.backends.cpu import fixed_point
from yoke.backends.cpu.arena import Arena, round_up
from yoke.backends.cpu.isa import ISA
from yoke.backends.cpu.jit import Floats, Halves, Ints, as_words
from yoke.backends.cpu.product import BLOCK_ROWS, product
from yoke.backends.cpu.simd import LANES
from yoke.backends.cpu.tape import PANEL, Buffer, Jobs, Kernel, Tape
from yoke.backends.cpu.team import Team

_STAGED = 1 << 20  # weights converted at a time, which bounds the memory that loading needs
_SHARES = 2  # of the panels, for each thread
_FIXED_POINT = ISA.fixed_point


class PackedMatrix:
    """16 bits a weight: bfloat16, or fixed point where the processor is faster with that."""

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, parts: int, arena: Arena, team: Team
    ) -> None:
        self.outputs, self.inputs = len(weight) // parts, weight.shape[1]
        self._team, self._parts = team, parts
        self._padded = round_up(self.inputs, LANES)
        self._groups = max(1, -(-self._padded // fixed_point.MAX_DEPTH))
        self._depth = round_up(max(1, -(-self._padded // self._groups)), LANES)
        count = -(-self.outputs // PANEL)
        self._bias = arena.zeros((count, parts, PANEL), np.float32)
        self._scales = arena.zeros((count, parts, self._groups, PANEL), np.float32) if _FIXED_POINT else None
        self._panels = arena.zeros((count, parts, self._padded // 2, PANEL), np.uint32)
        if bias is not None:
            padded = torch.nn.functional.pad(
                bias.float().view(parts, self.outputs), (0, count * PANEL - self.outputs)
            )
            self._bias[...] = padded.view(parts, count, PANEL).transpose(0, 1).numpy()
        step = max(1, _STAGED // (PANEL * max(1, self._padded)))
        for part, rows in enumerate(weight.tensor_split(parts) if self.inputs else ()):
            for first in range(0, count, step):
                self._pack(rows[first * PANEL : (first + step) * PANEL], slice(first, first + step), part)

    def multiply(self, tape: Tape, x: Buffer, y: Buffer, ending: int) -> None:
        assert x.width == self.inputs and y.width == self.outputs and len(x.array) <= len(y.array)
        scales = None
        if _FIXED_POINT:
            exact, x, scales = x, tape.like(x, x.width, np.uint16), tape.like(x, self._groups, np.float32)
            self._round(tape, exact.count, exact.array, x.array, scales.array)
        shares = min(len(self._panels), self._team.size * _SHARES if self._team.size > 1 else 1)
        tape.call(
            product,
            Jobs(x.count, BLOCK_ROWS, shares),
            count=x.count,
            x=x.array,
            x_stride=x.stride,
            x_scales=scales and scales.array,
            x_scales_stride=scales and scales.stride,
            panels=self._panels,
            panel_scales=self._scales,
            bias=self._bias,
            panel_count=len(self._panels),
            parts=self._parts,
            inputs=self._padded,
            depth=self._depth,
            shares=shares,
            ending=ending,
            y=y.array.view(np.float32),
            y_stride=y.stride,
        )

    def look_up(self, tape: Tape, tokens: Indices, first_token: int, y: Buffer) -> None:
        """Each token's row, or zeros if it is not here. A tied embedding thus needs no copy of its own."""
        assert y.width == self.inputs and self._parts == 1
        tape.call(
            _look_up,
            Jobs(y.count),
            tokens=tokens,
            first_token=first_token,
            held=self.outputs,
            panels=self._panels.view(np.uint16),
            scales=self._scales,
            inputs=self._padded,
            depth=self._depth,
            y=y.array,
            y_stride=y.stride,
        )

    def _pack(self, rows: torch.Tensor, panels: slice, part: int) -> None:
        staged = torch.zeros(
            round_up(len(rows), PANEL), self._padded, dtype=torch.float32 if _FIXED_POINT else torch.bfloat16
        )
        staged[: len(rows), : self.inputs] = rows
        if self._scales is not None:
            exact, staged = staged, torch.empty_like(staged, dtype=torch.uint16)
            scales = np.empty((len(staged), self._groups), np.float32)
            tape = Tape(Arena())
            self._round(tape, np.array([len(staged)]), exact.numpy(), staged.numpy(), scales)
            self._team.replay(tape)
            self._scales[panels, part] = scales.reshape(-1, PANEL, self._groups).swapaxes(1, 2)
        pairs = staged.view(torch.int32).view(-1, PANEL, self._padded // 2)
        torch.from_numpy(self._panels.view(np.int32))[panels, part] = pairs.transpose(1, 2)

    def _round(
        self, tape: Tape, count: Indices, x: np.ndarray, rounded: np.ndarray, scales: np.ndarray
    ) -> None:
        tape.call(
            fixed_point.round_rows,
            Jobs(count, fixed_point.ROUNDED_ROWS),
            count=count,
            x=x,
            stride=x.shape[1],
            inputs=self._padded,
            depth=self._depth,
            rounded=rounded,
            scales=scales,
            scales_stride=scales.shape[1],
        )


@Kernel
def _look_up(
    job: int,
    scratch: Floats,
    tokens: Ints,
    first_token: int,
    held: int,
    panels: Halves,
    scales: Floats,
    inputs: int,
    depth: int,
    y: Floats,
    y_stride: int,
) -> None:
    row = y + job * y_stride
    for i in range(y_stride):
        row[i] = 0
    token = tokens[job] - first_token
    if not 0 <= token < held:
        return
    panel, lane = divmod(token, PANEL)
    groups = -(-inputs // depth)
    for group in range(groups):
        for i in range(group * depth, min(inputs, (group + 1) * depth)):
            bits = panels[((panel * inputs + i) // 2 * PANEL + lane) * 2 + i % 2]
            if _FIXED_POINT:
                row[i] = np.int16(bits) * scales[(panel * groups + group) * PANEL + lane]
            else:
                as_words(row)[i] = bits << 16
