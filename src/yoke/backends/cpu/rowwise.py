"""Kernels that treat each row of the residual stream by itself."""

import math

from yoke.backends.cpu.jit import Floats, Ints
from yoke.backends.cpu.simd import LANES, Activations, leading, load, splat, store, store_activations, total
from yoke.backends.cpu.tape import Kernel

NORMED_ROWS = 8  # in a job


@Kernel
def normalize(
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
    y: Activations,
) -> None:
    for row in range(job * NORMED_ROWS, min(count[0], (job + 1) * NORMED_ROWS)):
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
            v = (load(values + i) - mean) * scale * load(weight + i)
            store_activations(y + (row * stride + i), v + load(bias + i) if centered else v)


@Kernel
def gather(
    job: int,
    scratch: Floats,
    table: Floats,
    table_stride: int,
    indices: Ints,
    add: int,
    y: Floats,
    y_stride: int,
) -> None:
    """y[job] = table[indices[job]], or +=."""
    source, target = table + indices[job] * table_stride, y + job * y_stride
    for i in range(0, table_stride, LANES):
        store(target + i, load(source + i) + load(target + i) if add else load(source + i))
