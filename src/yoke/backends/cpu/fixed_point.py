"""Rounds rows to scaled 16-bit integers, whose products AVX2 computes at twice the float32 rate.

Each group of a row is scaled until its Euclidean norm is just under 2**15.5. By Cauchy-Schwarz, the
product of two such groups fits 32 bits, so the sums are exact. The rounding error is at most 2e-4 of
the group's root mean square, a fifth of bfloat16's.
"""

import math

from yoke.backends.cpu.jit import Floats, Halves, Ints
from yoke.backends.cpu.simd import LANES, largest, load, maximum, splat, store_rounded, total
from yoke.backends.cpu.tape import Kernel

MAX_DEPTH = 1024  # numbers in a group
ROUNDED_ROWS = 8  # in a job
_NORM = 46_300  # with the rounding of MAX_DEPTH numbers, under the root of 2**31
_PEAK = 32_767
_TINY = 1e-20  # below it, the squares would underflow


@Kernel
def round_rows(
    job: int,
    scratch: Floats,
    count: Ints,
    x: Floats,
    stride: int,
    inputs: int,
    depth: int,
    rounded: Halves,
    scales: Floats,
    scales_stride: int,
) -> None:
    for row in range(job * ROUNDED_ROWS, min(count[0], (job + 1) * ROUNDED_ROWS)):
        for group in range(-(-inputs // depth)):
            start = row * stride + group * depth
            stop = start + min(depth, inputs - group * depth)
            squares = peak = splat(0)
            for i in range(start, stop, LANES):
                square = load(x + i) * load(x + i)
                squares += square
                peak = maximum(square, peak)
            # A NaN survives in the first argument, and reaches the output through the scale.
            scale = max(math.sqrt(total(squares)) / _NORM, math.sqrt(largest(peak)) / _PEAK) + _TINY
            scales[row * scales_stride + group] = scale
            inverse = splat(1 / scale)
            for i in range(start, stop, LANES):
                store_rounded(rounded + i, load(x + i) * inverse)
