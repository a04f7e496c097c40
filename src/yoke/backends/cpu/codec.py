"""How weights lie in a panel, and how the micro-kernel gets 16-bit numbers back from them.

A panel is PANEL outputs. It is a run of records, one for each group of inputs; the last may be short:

    scales [PANEL] float32    zeros [PANEL, 2] int16    steps [group / 8, planes, PANEL, 2] of 16 bits

A step is four pairs of inputs. The 16 bits of a lane hold the codes of one, two or four of its pairs,
so a step has four, two or one planes, and decoding never moves anything between lanes.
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

STEP_PAIRS = 4
PAIRS = ir.VectorType(I16, 2 * LANES)
# Small floats reach 1920, so this many of them keep to the norm that `fixed_point` needs.
MAX_FLOAT_GROUP = 512


@dataclass(frozen=True)
class Codec:
    bits: int
    header: int  # rows of PANEL words that open a record: the scales, then the zeros
    # Emits the numbers of the `part`th pair that a plane holds, given a function that loads the zeros.
    decode: Callable[[Any, Any, int, Callable[[], Any]], Any]

    @property
    def planes(self) -> int:
        return STEP_PAIRS * self.bits // 16

    def words(self, inputs: int, group: int) -> int:
        """Of a panel."""
        return (-(-inputs // group) * self.header + inputs * self.bits // 32) * PANEL

    def pack(self, codes: Tensor, headers: list[Tensor], group: int) -> Tensor:
        """[panels, words] from `codes` [outputs, whole groups] of int16, and `headers` [outputs, groups]."""
        parts = codes.view(len(codes), -1, 16 // self.bits, 2).unbind(2)
        lanes = parts[0]
        for index, part in enumerate(parts[1:], start=1):
            lanes = lanes | part << index * self.bits
        words = lanes.contiguous().view(torch.int32).view(len(codes), -1, group * self.bits // 32)
        records = torch.cat([*(header.view(torch.int32)[..., None] for header in headers), words], dim=2)
        return records.view(len(codes) // PANEL, PANEL, -1).transpose(1, 2)


def _all(value: int) -> Any:
    return PAIRS([value] * PAIRS.count)


def _whole(b: Any, plane: Any, part: int, zeros: Callable[[], Any]) -> Any:
    return plane


def _unsigned(bits: int) -> Codec:
    def decode(b: Any, plane: Any, part: int, zeros: Callable[[], Any]) -> Any:
        return b.sub(b.and_(b.lshr(plane, _all(part * bits)), _all(2**bits - 1)), zeros())

    return Codec(bits, 2, decode)


def _small_float(b: Any, plane: Any, part: int, zeros: Callable[[], Any]) -> Any:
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
CODECS = (Codec(16, 0, _whole), Codec(16, 1, _whole), _unsigned(8), _unsigned(4), Codec(8, 1, _small_float))
