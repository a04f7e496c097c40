"""Rounds rows to scaled 16-bit integers, whose products AVX2 computes at twice the float32 rate.

Each stretch of a row is scaled until its Euclidean norm is just under 2**15.5. By Cauchy-Schwarz, the
product of two such stretches fits 32 bits, so the sums are exact. The rounding error is at most 2e-4
of the stretch's root mean square, a fifth of bfloat16's.
"""

import math

from yoke.backends.cpu.jit import Floats, Halves, Ints
from yoke.backends.cpu.simd import (
    LANES,
    Activations,
    as_activations,
    largest,
    load_activations,
    maximum,
    splat,
    store_rounded,
    total,
)
from yoke.backends.cpu.tape import Kernel

MAX_DEPTH = 1024  # numbers in a stretch
ROUNDED_ROWS = 8  # in a job
_NORM = 46_300  # with the rounding of MAX_DEPTH numbers, under the root of 2**31
_PEAK = 32_767
_TINY = 1e-20  # below it, the squares would underflow


@Kernel
def round_rows(
    job: int,
    scratch: Floats,
    count: Ints,
    x: Activations,
    x_stride: int,
    width: int,  # of `x`; the inputs past it are zero
    inputs: int,
    depth: int,
    orders: Ints,  # [matrices, inputs], as `Quantized.order`
    ordered: int,
    matrices: Ints,  # [rows]: the matrix that each row will meet
    rounded: Halves,
    stride: int,
    scales: Floats,  # [stretches, most rows]
    most_rows: int,
) -> None:
    for row in range(job * ROUNDED_ROWS, min(count[0], (job + 1) * ROUNDED_ROWS)):
        for start in range(0, inputs, depth):
            values, length = x + (row * x_stride + start), min(depth, inputs - start)
            if ordered:
                values, order = as_activations(scratch), orders + (matrices[row] * inputs + start)
                for i in range(length):
                    values[i] = x[row * x_stride + order[i]] if order[i] >= 0 else 0
            elif start + length > width:
                length = width - start
                store_rounded(rounded + (row * stride + width), splat(0))
            squares = peak = splat(0)
            for i in range(0, length, LANES):
                square = load_activations(values + i) * load_activations(values + i)
                squares += square
                peak = maximum(square, peak)
            # A NaN survives in the first argument, and reaches the output through the scale.
            scale = max(math.sqrt(total(squares)) / _NORM, math.sqrt(largest(peak)) / _PEAK) + _TINY
            scales[start // depth * most_rows + row] = scale
            inverse = splat(1 / scale)
            for i in range(0, length, LANES):
                store_rounded(rounded + (row * stride + start + i), load_activations(values + i) * inverse)
