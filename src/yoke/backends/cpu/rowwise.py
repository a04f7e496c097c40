"""Kernels that treat each row of the residual stream by itself."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoke.backends.batch import Indices
from yoke.backends.cpu.arena import round_up
from yoke.backends.cpu.jit import Floats, Ints
from yoke.backends.cpu.simd import (
    LANES,
    as_activations,
    leading,
    load,
    splat,
    store,
    store_activations,
    total,
)
from yoke.backends.cpu.tape import Buffer, Jobs, Kernel, Tape

Table = NDArray[np.float32]
_NORMED_ROWS = 8  # in a job


def normalize(
    tape: Tape, x: Buffer, weight: Table, bias: Table | None, eps: float, y: Buffer, *, add: bool = False
) -> None:
    """Into activations, or added to the residual stream."""
    assert len(weight) == round_up(x.width, LANES) and x.stride == y.stride
    tape.call(
        _normalize,
        Jobs(x.count, _NORMED_ROWS),
        count=x.count,
        x=x.array,
        width=x.width,
        stride=x.stride,
        weight=weight,
        bias=bias,
        centered=bias is not None,
        eps=np.array([eps], np.float32),
        add=add,
        y=y.array.view(np.float32),
    )


def gather(tape: Tape, table: NDArray[Any], indices: Indices, y: Buffer, *, add: bool = False) -> None:
    """y[i] = table[indices[i]], or +=."""
    assert table.shape[1] <= y.stride and table.dtype == y.array.dtype
    source, target = table.view(np.float32), y.array.view(np.float32)
    tape.call(
        _gather,
        Jobs(y.count),
        table=source,
        table_stride=source.shape[1],
        indices=indices,
        add=add,
        y=target,
        y_stride=target.shape[1],
    )


@Kernel
def _normalize(
    job: int,
    scratch: Floats,
    count: Ints,
    x: Floats,
    width: int,
    stride: int,
    weight: Floats,
    bias: Floats,
    centered: int,  # layer norm, and not RMS norm
    eps: Floats,
    add: int,
    y: Floats,
) -> None:
    for row in range(job * _NORMED_ROWS, min(count[0], (job + 1) * _NORMED_ROWS)):
        values = x + row * stride
        mean = squares = splat(0)
        if centered:
            for i in range(0, width, LANES):
                mean += load(values + i)
            mean = splat(total(mean) / width)
        for i in range(0, width, LANES):
            deviation = leading(load(values + i) - mean, width - i, 0)
            squares += deviation * deviation
        scale = splat(1 / math.sqrt(total(squares) / width + eps[0]))
        for i in range(0, width, LANES):
            v, output = (load(values + i) - mean) * scale * load(weight + i), row * stride + i
            if centered:
                v += load(bias + i)
            if add:
                store(y + output, load(y + output) + v)
            else:
                store_activations(as_activations(y) + output, v)


@Kernel
def _gather(
    job: int,
    scratch: Floats,
    table: Floats,
    table_stride: int,
    indices: Ints,
    add: int,
    y: Floats,
    y_stride: int,
) -> None:
    source, target = table + indices[job] * table_stride, y + job * y_stride
    for i in range(table_stride):
        target[i] = source[i] + target[i] if add else source[i]
