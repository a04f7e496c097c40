"""Products with packed matrices.

Few rows take as long as the weights take to read, so one kernel turns codes into weights in its registers.
The weights are the left operand, which may stay in registers on Hopper too, and the rows fill the narrow
side of the matrix unit. Many rows repay writing the weights out once, for cuBLAS.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from yoke.backends.cuda.packing import Packed, read_plane


class Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    resident: int  # programs on a processor that keep enough reads in flight

    def constants(self, matrix: Packed) -> dict[str, Any]:
        return matrix.constants | {
            "ROWS": self.rows,
            "OUTPUTS": self.outputs,
            "UNIFORM": matrix.group % (matrix.planes * matrix.depth) == 0,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


NARROW, WIDE = Tiling(16, 64, 4, 4, 4), Tiling(64, 128, 8, 3, 2)
TELLING_ROWS = (WIDE.rows, 1)  # with the largest step, steps of these sizes launch every variant
_FUSED_ROWS = 256  # about where 4 more bytes of traffic for each weight cost less than the slower product
_LEAST_STEPS = 4  # of a split, or its pipeline would never fill
_COLUMNS = tl.constexpr(1024)  # of one program that treats rows alone


def multiply(x: Tensor, matrix: Packed, bias: Tensor | None, processors: int) -> Tensor:
    if len(x) > _FUSED_ROWS:
        return multiply_expanded(x, matrix, bias)
    x, rows, outputs = reorder(x, matrix), len(x), matrix.outputs
    tiling = NARROW if rows <= NARROW.rows else WIDE
    tiles = (math.ceil(rows / tiling.rows), math.ceil(outputs / tiling.outputs))
    # Where there are too few tiles to fill the card, their steps are split, and summed in order afterwards.
    wanted = max(1, processors * tiling.resident // math.prod(tiles))
    run = max(math.ceil(matrix.steps / wanted), _LEAST_STEPS)
    splits = math.ceil(matrix.steps / run)
    out = x.new_empty(rows, outputs)
    parts = x.new_empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
    ending = (out, parts, *((out, 0) if bias is None else (bias, 1)), rows, outputs)
    _product[*tiles, splits](
        x, x.shape[1], *matrix.arguments, matrix.steps, run, *ending, **tiling.constants(matrix)
    )
    if splits > 1:
        _sum_splits[rows, math.ceil(outputs / _COLUMNS.value)](*ending, splits)
    return out


def multiply_expanded(x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
    """torch's pool hands the same memory to one matrix after another."""
    weight = x.new_empty(matrix.height, matrix.columns)
    _expand[matrix.steps, matrix.height // NARROW.outputs](
        weight, matrix.columns, *matrix.arguments, OUTPUTS=NARROW.outputs, **matrix.constants
    )
    return functional.linear(reorder(x, matrix), weight[: matrix.outputs], bias)


def reorder(x: Tensor, matrix: Packed, choices: Tensor | None = None) -> Tensor:
    """Rows in the order of the matrix's columns.

    For a stack, one for each of `choices`, in the order of that matrix. A row of `x` serves as many in turn.
    """
    if matrix.order is None:
        return x
    out = x.new_empty(len(x if choices is None else choices), matrix.columns)
    _reorder[len(out), math.ceil(matrix.columns / _COLUMNS.value)](
        x, matrix.order, choices, out, matrix.inputs, matrix.columns, len(out) // len(x)
    )
    return out


@triton.jit
def accumulate(
    rows: tl.tensor,  # where each starts, [1, rows]
    live: tl.tensor,
    inputs: tl.tensor,
    matrix: tl.tuple,
    output: tl.tensor,  # [outputs, 1]
    start: tl.tensor,
    stop: tl.tensor,
    KIND: tl.constexpr,
    PLANES: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIFORM: tl.constexpr,  # a step lies within one group
) -> tl.tensor:
    """The product over steps [start, stop), as [outputs, rows]."""
    words, factors, height, group = matrix
    words += output * DEPTH + tl.arange(0, DEPTH)[None, :] + height.to(tl.int64) * start * DEPTH
    total = tl.full([output.shape[0], rows.shape[1]], 0, tl.float32)
    for step in range(start, stop):
        tile = tl.load(words)
        words += height * DEPTH
        for plane in tl.static_range(PLANES):
            first = (step * PLANES + plane) * DEPTH
            if plane == 0 or not UNIFORM:
                factor = tl.load(factors + first // group * height + output)
            column = first + tl.arange(0, DEPTH)[:, None]
            x = tl.load(rows + column, live & (column < inputs), 0.0)
            total = tl.dot(read_plane(tile, plane, factor, KIND, x.dtype), x, total)
    return total


@triton.jit(do_not_specialize=["group", "steps", "run", "biased", "rows"])
def _product(
    x: tl.tensor,
    inputs: tl.tensor,
    words: tl.tensor,
    factors: tl.tensor,
    height: tl.tensor,
    group: tl.tensor,
    steps: tl.tensor,
    run: tl.tensor,  # steps of one split
    out: tl.tensor,
    parts: tl.tensor,  # [splits, rows, outputs], if there are several splits
    bias: tl.tensor,  # not read unless `biased`
    biased: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    KIND: tl.constexpr,
    PLANES: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIFORM: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    split = tl.program_id(2)
    matrix = (words, factors, height, group)
    start, stop = split * run, tl.minimum(split * run + run, steps)
    total = accumulate(
        x + row * inputs, row < rows, inputs, matrix, output, start, stop, KIND, PLANES, DEPTH, UNIFORM
    )
    held = (row < rows) & (output < outputs)
    if tl.num_programs(2) > 1:
        tl.store(parts + (split * rows + row) * outputs + output, total, held)
    else:
        total += tl.load(bias + output, output < outputs * biased, 0.0).to(tl.float32)
        tl.store(out + row * outputs + output, total.to(out.dtype.element_ty), held)


@triton.jit(do_not_specialize=["biased", "rows", "splits"])
def _sum_splits(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    biased: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
) -> None:
    row = tl.program_id(0)
    output = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.load(bias + output, output < outputs * biased, 0.0).to(tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts + (split * rows + row) * outputs + output, output < outputs, 0.0)
    tl.store(out + row * outputs + output, total.to(out.dtype.element_ty), output < outputs)


@triton.jit(do_not_specialize=["group"])
def _expand(
    out: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    factors: tl.tensor,
    height: tl.tensor,
    group: tl.tensor,
    KIND: tl.constexpr,
    PLANES: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    step = tl.program_id(0)
    output = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    tile = tl.load(words + (step * height + output) * DEPTH + tl.arange(0, DEPTH)[None, :])
    for plane in tl.static_range(PLANES):
        first = (step * PLANES + plane) * DEPTH
        factor = tl.load(factors + first // group * height + output)
        column = first + tl.arange(0, DEPTH)[None, :]
        weights = read_plane(tile, plane, factor, KIND, out.dtype.element_ty)
        tl.store(out + output * columns + column, weights, column < columns)


@triton.jit(do_not_specialize=["serves"])
def _reorder(
    x: tl.tensor,
    order: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    columns: tl.tensor,
    serves: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if choices is not None:
        choice = tl.load(choices + row)
        if choice < 0:
            return
        order += choice * columns
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    source = tl.load(order + column, column < columns, -1)
    values = tl.load(x + row // serves * inputs + source, source >= 0, 0.0)
    tl.store(out + row * columns + column, values, column < columns)
