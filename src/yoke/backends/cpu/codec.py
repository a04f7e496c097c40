"""How weights lie in memory, and how the micro-kernel gets 16-bit numbers back from them.

A panel is PANEL outputs, and a plane of it is [PANEL, 2] lanes of 16 bits. A lane holds the codes of one,
two or four pairs of inputs, so decoding never moves anything between lanes.

Consecutive planes are dealt in turn to streams that lie far apart, since a core that follows four
streams reads memory a third faster than one that follows one. A step reads a plane of each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from yoke.backends.cpu.isa import FEATURES
from yoke.backends.cpu.jit import I8, I16, call
from yoke.backends.cpu.simd import LANES, PANEL, by_register

STREAMS = 4
PAIRS = ir.VectorType(I16, 2 * LANES)
# Small floats reach 1920, so this many of them keep to the norm that `fixed_point` needs.
MAX_FLOAT_GROUP = 512


@dataclass(frozen=True)
class Codec:
    bits: int
    decode: Callable[[Any, Any, int], Any]  # emits the numbers of the `part`th pair that a plane holds
    streams: int = STREAMS
    has_zeros: bool = False  # which are still to be taken from those numbers

    @property
    def parts(self) -> int:
        return 16 // self.bits

    @property
    def step(self) -> int:
        """In pairs."""
        return self.streams * self.parts

    def pack(self, codes: Tensor) -> Tensor:
        """[streams, panels, steps, PANEL] words, from [outputs, inputs] of int16."""
        lanes, *others = codes.unflatten(1, (-1, self.parts, 2)).unbind(2)
        for index, part in enumerate(others, start=1):
            lanes = lanes | part << index * self.bits
        words = lanes.contiguous().view(torch.int32).view(len(codes) // PANEL, PANEL, -1, self.streams)
        return words.permute(3, 0, 2, 1)


def _all(value: int) -> Any:
    return PAIRS([value] * PAIRS.count)


def _whole(b: Any, plane: Any, part: int) -> Any:
    return plane


def _unsigned(bits: int) -> Codec:
    def decode(b: Any, plane: Any, part: int) -> Any:
        return b.and_(b.lshr(plane, _all(part * bits)), _all(2**bits - 1))

    return Codec(bits, decode, has_zeros=True)


def _small_float(b: Any, plane: Any, part: int) -> Any:
    """A byte is five bits of a signed number, then three that say how far to shift it."""
    number = b.ashr(b.shl(plane, _all(8 - 8 * part)), _all(11))
    if "avx2" not in FEATURES or "avx512bw" in FEATURES:
        return b.shl(number, b.and_(b.lshr(plane, _all(8 * part)), _all(7)))
    # AVX2 cannot shift 16-bit lanes each by its own count, so it looks up the powers of two.
    octets = ir.VectorType(I8, 4 * LANES)
    table = octets([1 << index % 8 for index in range(octets.count)])
    shifts = b.bitcast(b.and_(plane, _all(0x0707)), octets)
    look_up = partial(call, b, "llvm.x86.avx2.pshuf.b", ir.VectorType(I8, 32))
    powers = b.bitcast(by_register(b, look_up, table, shifts), PAIRS)
    return b.mul(number, b.and_(b.lshr(powers, _all(8 * part)), _all(255)))


def to_small_floats(e4m3: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and their unit, for each group along the last dimension.

    The eight highest powers of two in a group keep every bit. What is smaller than those is rounded
    to a two-thousandth of the group's range.
    """
    bits = e4m3.view(torch.uint8).to(torch.int16)
    largest = (bits & 127).amax(-1, keepdim=True)
    exponent, top = (bits >> 3) & 15, (largest >> 3).clamp(min=8)
    shift = exponent.clamp(min=1) - top + 7
    number = (((bits & 7) + (exponent.clamp(max=1) << 3) << 1 >> (-shift).clamp(min=0)) + 1) >> 1
    codes = (number * (1 - (bits >> 7 << 1)) << 3 | shift.clamp(min=0)) & 255
    return codes, torch.where(largest == 127, torch.nan, 2.0 ** (top - 17.0))[..., 0]


BF16, INT16, UINT8, UINT4, FLOAT8 = range(5)
CODECS = (Codec(16, _whole, streams=1), Codec(16, _whole), _unsigned(8), _unsigned(4), Codec(8, _small_float))
