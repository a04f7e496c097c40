"""The kernel of the linear layers and the experts, with what follows a product fused into it."""

import math

from yoke.backends.cpu.codec import BF16, INT16
from yoke.backends.cpu.fixed_point import MAX_DEPTH
from yoke.backends.cpu.isa import ISA
from yoke.backends.cpu.jit import Floats, Halves, Ints, Words, as_words, helper
from yoke.backends.cpu.simd import (
    LANES,
    LOG2E,
    PANEL,
    Vec,
    as_activations,
    exp2,
    load,
    splat,
    store,
    store_activations,
)
from yoke.backends.cpu.tape import Kernel
from yoke.backends.cpu.tile import DECODING_ROWS, EXPANDED_APART, TILE_ROWS, bf16_tile, expand, fixed_tile

STORE, ADD, SILU, GELU_TANH = range(4)  # what becomes of the sums
BLOCK_ROWS = 192  # in a job: they share each panel while it is in the nearest cache
BLOCK = 3  # words in a table of blocks: the matrix, the first row, the rows
SCRATCH_FLOATS = (2 * BLOCK_ROWS + MAX_DEPTH) * PANEL

_GELU = -2 * math.sqrt(2 / math.pi) * LOG2E
_STREAM_AHEAD = ISA.lookahead // 4  # words
_STRIPS, _HAS_BF16 = ISA.strips, not ISA.fixed_point


@helper
def _activate(v: Vec, ending: int) -> Vec:
    """Both are v * sigmoid(v * slope)."""
    slope = splat(-LOG2E) if ending == SILU else splat(_GELU) + splat(_GELU * 0.044715) * v * v
    return v / (splat(1) + exp2(v * slope))


@helper
def _finish(
    sums: Floats, gates: Floats, rows: int, ending: int, gated: bool, y: Floats, at: int, stride: int
) -> None:
    for row in range(rows):
        for i in range(0, PANEL, LANES):
            v, output = load(sums + (row * PANEL + i)), at + row * stride + i
            if ending == STORE:
                store(y + output, v)
            elif ending == ADD:
                store(y + output, load(y + output) + v)
            else:
                v = v * _activate(load(gates + (row * PANEL + i)), ending) if gated else _activate(v, ending)
                store_activations(as_activations(y) + output, v)


@Kernel
def product(
    job: int,
    scratch: Floats,
    count: Ints,
    blocks: Ints,  # which rows meet which matrix, if there are several
    listed: int,
    x: Halves,  # activations, for BF16
    x_stride: int,
    x_scales: Floats,  # [stretches, most rows], for fixed point
    most_rows: int,
    codec: int,
    codes: Words,  # [streams, matrices, panels, parts, steps, PANEL]
    apart: int,
    pace: int,  # words of a stream for LANES inputs
    scales: Floats,  # [matrices, panels, parts, groups, PANEL]
    zeros: Words,  # the same in pairs of int16, or one row for all
    zeros_stride: int,
    panel_count: int,
    parts: int,  # 2 for gates and values
    bias: Floats,  # [panels, parts, PANEL]
    inputs: int,
    depth: int,  # inputs in a stretch, which all tiles pass before the next
    group: int,  # inputs that have one scale
    shares: int,  # jobs that split the panels
    ending: int,
    y: Floats,  # activations, if the ending is one
    y_stride: int,
) -> None:
    block, share = divmod(job, shares)
    if listed:
        matrix, first, height = blocks[block * BLOCK], blocks[block * BLOCK + 1], blocks[block * BLOCK + 2]
    else:
        block_count = -(-count[0] // BLOCK_ROWS)
        matrix, first = 0, count[0] * block // block_count
        height = count[0] * (block + 1) // block_count - first
    tiles = -(-height // TILE_ROWS)
    short, taller = divmod(height, tiles)
    stretches, groups, stretch_groups = max(1, -(-inputs // depth)), -(-inputs // group), depth // group
    gates, expanded = scratch, as_words(scratch + 2 * BLOCK_ROWS * PANEL)
    expanding = codec > INT16 and height > DECODING_ROWS
    # Weights are read once, in order. Each of several tiles prefetches a share of the next stretch.
    streaming, tile_pace = tiles == 1 and not expanding, -(-pace // tiles)
    # LANES inputs are two steps of INT16. They are eight pairs of BF16, whose tile counts in bytes.
    ahead_step = -(-tile_pace // 2) if codec <= INT16 or expanding else PANEL

    for panel in range(panel_count * share // shares * parts, panel_count * (share + 1) // shares * parts):
        part, index = panel % parts, matrix * panel_count * parts + panel
        sums = gates + part * BLOCK_ROWS * PANEL
        for stretch in range(stretches):
            start, length = stretch * depth, min(depth, inputs - stretch * depth)
            weights, first_group = (
                codes + (index * inputs + start) // LANES * pace,
                index * groups + stretch * stretch_groups,
            )
            points, form, distance = zeros + first_group * zeros_stride, codec, apart
            ahead = weights + (_STREAM_AHEAD if streaming else length // LANES * pace)
            if expanding:
                expand(codec, weights, apart, points, zeros_stride, length // 2, group // 2, expanded)
                weights, form, distance = expanded, INT16, EXPANDED_APART
            top = 0
            for tile in range(tiles):
                rows, row, c = short + (tile < taller), first + top, sums + top * PANEL
                if not stretch:
                    for i in range(0, rows * PANEL, LANES):
                        store(c + i, load(bias + (panel * PANEL + i % PANEL)))
                if _HAS_BF16 and codec == BF16:
                    bf16_tile(
                        rows, _STRIPS, as_activations(x) + (row * x_stride + start), x_stride,
                        weights, PANEL, length // 2, c, PANEL, True, ahead, ahead_step,
                    )  # fmt: skip
                else:
                    fixed_tile(
                        form, rows, x + (row * x_stride + start), x_stride,
                        x_scales + (stretch * most_rows + row),
                        weights, distance, scales + first_group * PANEL, points, zeros_stride,
                        length // 2, group // 2, c, ahead, apart, ahead_step,
                    )  # fmt: skip
                if stretch + 1 == stretches and part + 1 == parts:
                    at = row * y_stride + panel // parts * PANEL
                    _finish(c, gates + top * PANEL, rows, ending, part > 0, y, at, y_stride)
                ahead += length // LANES * tile_pace
                top += rows
