"""Sixteen floats as one value. LLVM lowers it to one, two or four of the processor's registers."""

import math
import operator
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from yoke.backends.cpu.isa import ISA
from yoke.backends.cpu.jit import (
    F32,
    I16,
    I32,
    Floats,
    Halves,
    Words,
    as_floats,
    as_halves,
    at,
    call,
    primitive,
)

LANES = 16
PANEL = ISA.strips * LANES  # the columns of a tile. Rows are padded with zeros to a multiple of it.
LOG2E = math.log2(math.e)
FLOATS, INTS, SHORTS = (ir.VectorType(kind, LANES) for kind in (F32, I32, I16))
_ROUNDER = 1.5 * 2**23  # adding it rounds a float to an integer, and leaves that in the low bits


class _VecType(types.Type):  # type: ignore[misc]
    pass


_vec = _VecType("f32x16")
register_model(_VecType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
Vec = Annotated[Any, _vec]


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _context: lambda x, y: _vec if x == y == _vec else None)
    lower_builtin(function, _VecType, _VecType)(
        lambda _context, b, _signature, xy: getattr(b, instruction)(*xy)
    )


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def floats(value: float) -> Any:
    return FLOATS([float(np.float32(value))] * LANES)


def ints(value: int) -> Any:
    return INTS([value] * LANES)


def broadcast(b: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return b.shuffle_vector(b.insert_element(empty, scalar, I32(0)), empty, ints(0))


def multiply_add(b: Any, x: Any, y: Any, z: Any) -> Any:
    return call(b, "llvm.fmuladd.v16f32", FLOATS, x, y, z)


def by_register(b: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Apply `emit` to each half of 64-byte vectors, which is one of AVX2's registers."""

    def lanes(start: int, count: int) -> Any:
        return ir.VectorType(I32, count)(list(range(start, start + count)))

    halves = [
        emit(*(b.shuffle_vector(v, v, lanes(half * v.type.count // 2, v.type.count // 2)) for v in vectors))
        for half in (0, 1)
    ]
    return b.shuffle_vector(*halves, lanes(0, 2 * halves[0].type.count))


def widen(b: Any, pairs: Any, half: int) -> Any:
    """The first or second bfloat16 of each pair."""
    return b.bitcast(b.and_(pairs, ints(-0x10000)) if half else b.shl(pairs, ints(16)), FLOATS)


def _narrow(b: Any, v: Any) -> Any:
    """The nearest bfloat16, ties to even, in the low half of each lane."""
    bits = b.bitcast(v, INTS)
    odd = b.and_(b.lshr(bits, ints(16)), ints(1))
    return b.lshr(b.add(b.add(bits, ints(0x7FFF)), odd), ints(16))


def _larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _fold(b: Any, v: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (8, 4, 2, 1):
        v = combine(v, b.shuffle_vector(v, v, INTS([(lane + distance) % LANES for lane in range(LANES)])))
    return b.extract_element(v, I32(0))


@primitive
def splat(b: Any, value: float) -> Vec:
    return broadcast(b, value)


@primitive
def load(b: Any, source: Floats) -> Vec:
    return b.load(at(b, source, FLOATS), align=4)


@primitive
def store(b: Any, target: Floats, v: Vec) -> None:
    b.store(v, at(b, target, FLOATS), align=4)


@primitive
def load_bf16(b: Any, source: Halves) -> Vec:
    return widen(b, b.zext(b.load(at(b, source, SHORTS), align=2), INTS), 0)


@primitive
def store_bf16(b: Any, target: Halves, v: Vec) -> None:
    b.store(b.trunc(_narrow(b, v), SHORTS), at(b, target, SHORTS), align=2)


@primitive
def store_rounded(b: Any, target: Halves, v: Vec) -> None:
    """As the nearest 16-bit integers."""
    b.store(b.trunc(b.bitcast(b.fadd(v, floats(_ROUNDER)), INTS), SHORTS), at(b, target, SHORTS), align=2)


@primitive
def store_in_pairs(b: Any, target: Words, v: Vec, second: bool) -> None:
    """As one bfloat16 of each pair. Writing the first clears the second, which may hold a stale NaN."""
    pairs, new = at(b, target, INTS), _narrow(b, v)
    both = b.or_(b.and_(b.load(pairs, align=4), ints(0xFFFF)), b.shl(new, ints(16)))
    b.store(b.select(second, both, new), pairs, align=4)


@primitive
def maximum(b: Any, x: Vec, y: Vec) -> Vec:
    """Lane by lane. Where either is NaN, `y`."""
    return _larger(b, x, y)


@primitive
def largest(b: Any, v: Vec) -> float:
    return _fold(b, v, lambda x, y: _larger(b, x, y))


@primitive
def total(b: Any, v: Vec) -> float:
    return _fold(b, v, b.fadd)


@primitive
def leading(b: Any, v: Vec, count: int, rest: float) -> Vec:
    """The first `count` lanes of `v`, and `rest` in the others."""
    kept = b.icmp_signed("<", INTS(list(range(LANES))), broadcast(b, b.trunc(count, I32)))
    return b.select(kept, v, broadcast(b, rest))


@primitive
def where_above(b: Any, v: Vec, floor: Vec, values: Vec) -> Vec:
    """`values` in the lanes where `v` is above `floor`, and zero in the others."""
    return b.select(b.fcmp_ordered(">", v, floor), values, floats(0))


@primitive
def any_above(b: Any, v: Vec, floor: Vec) -> bool:
    return b.icmp_unsigned("!=", b.bitcast(b.fcmp_ordered(">", v, floor), I16), I16(0))


# A least-squares fit of 2**f on [-1/2, 1/2], highest power first, good to 2e-7 and exact at zero.
_EXP2_TERMS = (0.00132186978, 0.00967174403, 0.0555089347, 0.240222373, 0.693146855, 1)


@primitive
def exp2(b: Any, v: Vec) -> Vec:
    """2**v. It is exactly zero from -127 down, stops growing at 126, and keeps NaN."""
    v = _larger(b, floats(-127), v)
    v = b.select(b.fcmp_ordered("<", floats(126), v), floats(126), v)
    shifted = b.fadd(v, floats(_ROUNDER + 127))
    fraction = b.fsub(v, b.fsub(shifted, floats(_ROUNDER + 127)))
    power = floats(_EXP2_TERMS[0])
    for term in _EXP2_TERMS[1:]:
        power = multiply_add(b, power, fraction, floats(term))
    return b.fmul(power, b.bitcast(b.shl(b.bitcast(shifted, INTS), ints(23)), FLOATS))


# What a product reads as its left operand: bfloat16 where the processor multiplies that, else float32.
ACTIVATION: Any = np.uint16 if ISA.bf16_dot else np.float32
ACTIVATION_BYTES = np.dtype(ACTIVATION).itemsize
Activations = Annotated[Any, types.CPointer(types.uint16 if ISA.bf16_dot else types.float32)]
as_activations = as_halves if ISA.bf16_dot else as_floats
load_activations = load_bf16 if ISA.bf16_dot else load
store_activations = store_bf16 if ISA.bf16_dot else store
