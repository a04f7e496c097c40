"""The kernel of the linear layers and the experts, with what follows a product fused into it."""

import math

import numpy as np

from yoke.backends.cpu.codec import BF16, INT16, STREAMS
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
from yoke.backends.cpu.tile import (
    DECODING_ROWS,
    EXPANDED_APART,
    SUMMED_ROWS,
    TILE_ROWS,
    bf16_tile,
    expand,
    fixed_tile,
)

STORE, ADD, SILU, GELU_TANH = range(4)  # what becomes of the sums
BLOCK_ROWS = 192  # in a job: they share each panel while it is in the nearest cache
BLOCK = 3  # words in a table of blocks: the matrix, the first row, the rows
_SPARE = MAX_DEPTH * PANEL  # words for a stretch that is expanded, or else for the sums of groups
SCRATCH_FLOATS = 2 * BLOCK_ROWS * PANEL + _SPARE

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


@helper
def _sum_groups(row: Halves, inputs: int, group: int, sums: Words) -> None:
    for start in range(0, inputs, group):
        total, numbers = 0, row + start
        for i in range(min(group, inputs - start)):
            total += int(np.int16(numbers[i]))
        sums[start // group * SUMMED_ROWS] = total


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
    stretches, groups, stretch_groups = max(1, -(-inputs // depth)), -(-inputs // group), depth // group
    gates, spare = scratch, as_words(scratch + 2 * BLOCK_ROWS * PANEL)
    # Narrow codes are decoded by each of a few tiles, or expanded once for many.
    decoding = codec > INT16 and height <= SUMMED_ROWS and groups * SUMMED_ROWS <= _SPARE
    expanding = codec > INT16 and not decoding
    tiles = -(-height // (DECODING_ROWS if decoding else TILE_ROWS))
    short, taller = divmod(height, tiles)
    for row in range(height if decoding else 0):
        _sum_groups(x + (first + row) * x_stride, inputs, group, spare + row)
    # Weights are read once, in order. Each of several tiles prefetches a part of a stream's next stretch.
    streams, streaming = 1 if codec == BF16 else STREAMS, tiles == 1 and not expanding
    tile_pace = -(-pace // max(1, tiles // streams))
    # LANES inputs are two steps of INT16. They are eight pairs of BF16, whose tile counts in bytes.
    ahead_step = -(-tile_pace // 2) if codec <= INT16 or expanding else PANEL

    for panel in range(panel_count * share // shares * parts, panel_count * (share + 1) // shares * parts):
        part, index = panel % parts, matrix * panel_count * parts + panel
        sums = gates + part * BLOCK_ROWS * PANEL
        for stretch in range(stretches):
            start, length = stretch * depth, min(depth, inputs - stretch * depth)
            weights = codes + (index * inputs + start) // LANES * pace
            first_group = index * groups + stretch * stretch_groups
            points, form, distance = zeros + first_group * zeros_stride, codec, apart
            following = weights + (_STREAM_AHEAD if streaming else length // LANES * pace)
            if expanding:
                expand(codec, weights, apart, points, zeros_stride, length // 2, group // 2, spare)
                weights, form, distance = spare, INT16, EXPANDED_APART
            top = 0
            for tile in range(tiles):
                rows, row, c = short + (tile < taller), first + top, sums + top * PANEL
                turn, stream = divmod(tile, streams)
                ahead = following + (stream * apart + turn * (length // LANES * tile_pace))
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
                        spare + (stretch * stretch_groups * SUMMED_ROWS + top),
                        weights, distance, scales + first_group * PANEL, points, zeros_stride,
                        length // 2, group // 2, c, ahead, ahead_step,
                    )  # fmt: skip
                if stretch + 1 == stretches and part + 1 == parts:
                    at = row * y_stride + panel // parts * PANEL
                    _finish(c, gates + top * PANEL, rows, ending, part > 0, y, at, y_stride)
                top += rows
