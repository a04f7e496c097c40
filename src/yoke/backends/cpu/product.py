"""The kernel of the linear layers, with what follows a product fused into it."""

import math
from typing import Annotated, Any

from yoke.backends.cpu.isa import ISA
from yoke.backends.cpu.jit import Floats, Halves, Ints, Words, helper, numba_type
from yoke.backends.cpu.simd import (
    LANES,
    LOG2E,
    Activations,
    Vec,
    as_activations,
    exp2,
    load,
    splat,
    store,
    store_activations,
)
from yoke.backends.cpu.tape import PANEL, Kernel
from yoke.backends.cpu.tile import STRIPS, TILE_ROWS, weight_tile

STORE, ADD, SILU, GELU_TANH = range(4)  # what becomes of the sums
BLOCK_ROWS = 192  # in a job: they share each panel while it is in the nearest cache
SCRATCH_FLOATS = (2 * BLOCK_ROWS + TILE_ROWS) * PANEL

_FIXED_POINT = ISA.fixed_point
_Operands = Annotated[Any, numba_type(Halves if _FIXED_POINT else Activations)]
_GELU = -2 * math.sqrt(2 / math.pi) * LOG2E
_STREAM_AHEAD = ISA.lookahead // 4  # words


@helper
def _activate(v: Vec, ending: int) -> Vec:
    """Both are v * sigmoid(v * slope)."""
    slope = splat(-LOG2E) if ending == SILU else splat(_GELU) + splat(_GELU * 0.044715) * v * v
    return v / (splat(1) + exp2(v * slope))


@Kernel
def product(
    job: int,
    scratch: Floats,
    count: Ints,
    x: _Operands,
    x_stride: int,
    x_scales: Floats,  # [rows, groups], for fixed point
    x_scales_stride: int,
    panels: Words,  # [panels, parts, inputs / 2, PANEL]
    panel_scales: Floats,  # [panels, parts, groups, PANEL], for fixed point
    bias: Floats,  # [panels, parts, PANEL]
    panel_count: int,
    parts: int,  # 2 for gates and values
    inputs: int,
    depth: int,  # inputs in a group
    shares: int,  # jobs that split the panels
    ending: int,
    y: Floats,  # activations, if the ending is one
    y_stride: int,
) -> None:
    block, share = divmod(job, shares)
    blocks = -(-count[0] // BLOCK_ROWS)
    first = count[0] * block // blocks
    height = count[0] * (block + 1) // blocks - first
    tiles = -(-height // TILE_ROWS)
    groups = max(1, -(-inputs // depth))
    short, taller = divmod(height, tiles)
    partial, sums, gates = scratch, scratch + TILE_ROWS * PANEL, scratch + (TILE_ROWS + BLOCK_ROWS) * PANEL

    for panel in range(panel_count * share // shares * parts, panel_count * (share + 1) // shares * parts):
        column, part = panel // parts * PANEL, panel % parts
        for group in range(groups):
            pairs = min(depth, inputs - group * depth) // 2
            weights = panels + (panel * inputs + group * depth) // 2 * PANEL
            # Weights are read once, in order. Each tile prefetches a share of the group that comes next.
            ahead = weights + (_STREAM_AHEAD if tiles == 1 else pairs * PANEL)
            ahead_words = pairs * PANEL // tiles
            ahead_step = -(-4 * PANEL // tiles)
            top = 0
            for tile in range(tiles):
                rows = short + (tile < taller)
                left = x + ((first + top) * x_stride + group * depth)
                weight_tile(
                    rows, STRIPS, left, x_stride, weights, PANEL, pairs, partial, PANEL, False,
                    ahead + tile * ahead_words, ahead_step,
                )  # fmt: skip
                for row in range(top, top + rows):
                    for i in range(0, PANEL, LANES):
                        v = load(partial + ((row - top) * PANEL + i))
                        if _FIXED_POINT:
                            v *= load(panel_scales + ((panel * groups + group) * PANEL + i))
                            v *= splat(x_scales[(first + row) * x_scales_stride + group])
                        held, output = row * PANEL + i, (first + row) * y_stride + column + i
                        v += load(sums + held if group else bias + (panel * PANEL + i))
                        if group + 1 < groups:
                            store(sums + held, v)
                        elif ending == STORE:
                            store(y + output, v)
                        elif ending == ADD:
                            store(y + output, load(y + output) + v)
                        elif part + 1 < parts:
                            store(gates + held, _activate(v, ending))
                        else:
                            v = v * load(gates + held) if part else _activate(v, ending)
                            store_activations(as_activations(y) + output, v)
                top += rows
