"""The micro-kernel, which serves linear layers, QK and PV:

    c[rows, 16 strips] += a[rows, 2 pairs] @ b[pairs, 16 strips, 2]

`b` interleaves two consecutive steps of the sum, as the processors' paired products want. Each
output is summed in the order of the pairs whatever the tile's shape, so a row's result does not
depend on the rows beside it. Each shape is a function of its own, so that it has all the registers.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from yoke.backends.cpu.codec import CODECS, INT16, PAIRS, STREAMS, Codec
from yoke.backends.cpu.fixed_point import MAX_DEPTH
from yoke.backends.cpu.isa import FEATURES, ISA
from yoke.backends.cpu.jit import I8, I32, I64, Floats, Halves, Words, at, call, primitive
from yoke.backends.cpu.simd import (
    FLOATS,
    INTS,
    LANES,
    PANEL,
    Activations,
    broadcast,
    by_register,
    ints,
    multiply_add,
    widen,
)

TILE_ROWS = 6
DECODING_ROWS = 4  # a taller tile has no registers left to decode in
SUMMED_ROWS = 2 * DECODING_ROWS
EXPANDED_APART = (MAX_DEPTH // 2 // STREAMS + 1) * PANEL
LINE = 64  # bytes in a cache line, and in a pair of a strip

_GROUPS_AHEAD = 4
_HEIGHTS = range(1, TILE_ROWS + 1)


def _pair(b: Any, a: Any) -> Any:
    return broadcast(b, b.load(at(b, a, I32), align=2))


def _widening(b: Any, a: Any, pairs: Any, sums: Any, half: int) -> Any:
    """float32 activations, bfloat16 weights."""
    return multiply_add(b, broadcast(b, b.load(b.gep(a, [I64(half)]))), widen(b, pairs, half), sums)


def _bf16_dot(b: Any, a: Any, pairs: Any, sums: Any, _: int) -> Any:
    x = _pair(b, a)
    if "avx512bf16" in FEATURES:
        operands = b.bitcast(pairs, PAIRS), b.bitcast(x, PAIRS)
        return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *operands)
    for half in (1, 0):  # the instruction's definition
        sums = multiply_add(b, widen(b, x, half), widen(b, pairs, half), sums)
    return sums


def _integer_dot(b: Any, x: Any, pairs: Any, sums: Any) -> Any:
    """Two products a lane for the price of one float32 product."""

    def accumulate(name: str, x: Any, pairs: Any, sums: Any) -> Any:
        return _pinned(b, b.add(sums, call(b, name, sums.type, x, pairs)))

    if "avx512bw" in FEATURES:
        return accumulate("llvm.x86.avx512.pmaddw.d.512", b.bitcast(x, PAIRS), pairs, sums)
    if "avx2" in FEATURES:
        return by_register(b, partial(accumulate, "llvm.x86.avx2.pmadd.wd"), b.bitcast(x, PAIRS), pairs, sums)
    for shift in (16, 0):  # the instruction's definition
        halves = (b.ashr(b.shl(b.bitcast(v, INTS), ints(shift)), ints(16)) for v in (x, pairs))
        sums = b.add(sums, b.mul(*halves))
    return sums


def _pinned(b: Any, register: Any) -> Any:
    """Emits nothing. It keeps LLVM from regrouping the sums of an unrolled loop, which makes it spill."""
    return b.asm(
        ir.FunctionType(register.type, [register.type]), "", "=v,0,~{memory}", [register], side_effect=True
    )


def _fence(b: Any) -> None:
    """Emits nothing. It keeps LLVM from overlapping two passes, for which AVX2 has too few registers."""
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _offset(b: Any, pointer: Any, stride: Any, count: Any, extra: int = 0) -> Any:
    return b.gep(b.gep(pointer, [b.mul(stride, count)]), [I64(extra)])


def _prefetch(b: Any, address: Any) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def _floating(rows: int, strips: int, b: Any, *arguments: Any) -> None:
    a, a_stride, panel, panel_stride, pairs, c, c_stride, resume, ahead, ahead_step = arguments
    step, passes = (_bf16_dot, 1) if ISA.bf16_dot else (_widening, 2)
    cells = [(row, strip) for row in range(rows) for strip in range(strips)]
    outputs = {cell: at(b, _offset(b, c, c_stride, I64(cell[0]), cell[1] * LANES), FLOATS) for cell in cells}
    sums = {cell: cgutils.alloca_once_value(b, FLOATS(None)) for cell in cells}
    with b.if_then(resume):
        for cell in cells:
            b.store(b.load(outputs[cell], align=4), sums[cell])
    lefts = [_offset(b, a, a_stride, I64(row)) for row in range(rows)]
    with cgutils.for_range(b, pairs) as loop:
        # A short tile waits on memory, not on arithmetic, so it asks for every line.
        for line in range(strips if rows < 4 else 1):
            _prefetch(b, _offset(b, at(b, ahead, I8), ahead_step, loop.index, line * LINE))
        for part in range(passes):
            columns = [
                b.load(at(b, _offset(b, panel, panel_stride, loop.index, strip * LANES), INTS), align=4)
                for strip in range(strips)
            ]
            for row, strip in cells:
                left = _offset(b, lefts[row], I64(2), loop.index)
                b.store(step(b, left, columns[strip], b.load(sums[row, strip]), part), sums[row, strip])
            _fence(b)
    for cell in cells:
        b.store(b.load(sums[cell]), outputs[cell], align=4)


@contextmanager
def _groups(b: Any, codec: Codec, pairs: Any, group: Any) -> Iterator[tuple[Any, Any, Any]]:
    """A loop over the groups, of which the last may be short. It yields the index and the range of steps."""
    steps, length = (b.udiv(count, I64(codec.step)) for count in (pairs, group))
    with cgutils.for_range_slice(b, I64(0), steps, length) as (first, index):
        stop = b.add(first, length)
        yield index, first, b.select(b.icmp_signed("<", steps, stop), steps, stop)


def _plane(b: Any, codes: Any, apart: Any, step: Any, stream: int, strip: int) -> Any:
    return at(b, _offset(b, _offset(b, codes, apart, I64(stream)), I64(PANEL), step, strip * LANES), PAIRS)


def _decoded(b: Any, codec: Codec, codes: Any, apart: Any, step: Any, pair: int, strip: int) -> Any:
    stream, part = divmod(pair, codec.parts)
    return codec.decode(b, b.load(_plane(b, codes, apart, step, stream, strip), align=4), part)


def _strip(b: Any, table: Any, strip: int, kind: Any) -> Any:
    return b.load(at(b, b.gep(table, [I64(strip * LANES)]), kind), align=4)


def _fixed(codec: Codec, rows: int, b: Any, *arguments: Any) -> None:
    a, a_stride, a_scales, a_sums, codes, apart, scales, zeros, zeros_stride, pairs, group, c = arguments[:-2]
    ahead, ahead_step = arguments[-2:]
    strips = range(ISA.strips)
    lefts = [_offset(b, a, a_stride, I64(row)) for row in range(rows)]
    with _groups(b, codec, pairs, group) as (index, first, stop):
        own_scales, own_zeros = _offset(b, scales, I64(PANEL), index), _offset(b, zeros, zeros_stride, index)
        for table, strip in itertools.product((own_scales, own_zeros), strips):
            _prefetch(b, at(b, b.gep(table, [I64(_GROUPS_AHEAD * PANEL + strip * LANES)]), I8))
        sums = {
            cell: cgutils.alloca_once_value(b, INTS(None)) for cell in itertools.product(range(rows), strips)
        }
        with cgutils.for_range(b, stop, start=first) as loop:
            for strip in strips:
                _prefetch(b, at(b, _offset(b, ahead, ahead_step, loop.index, strip * LANES), I8))
            for pair in range(codec.step):
                columns = [_decoded(b, codec, codes, apart, loop.index, pair, strip) for strip in strips]
                for row in range(rows):
                    x = _pair(b, _offset(b, lefts[row], I64(2 * codec.step), loop.index, 2 * pair))
                    for strip in strips:
                        b.store(
                            _integer_dot(b, x, columns[strip], b.load(sums[row, strip])), sums[row, strip]
                        )
        for (row, strip), total in sums.items():
            output = at(b, b.gep(c, [I64(row * PANEL + strip * LANES)]), FLOATS)
            v = b.load(total)
            if codec.has_zeros:
                row_sum = broadcast(b, b.load(_offset(b, a_sums, I64(SUMMED_ROWS), index, row)))
                v = b.sub(v, b.mul(b.ashr(_strip(b, own_zeros, strip, INTS), ints(16)), row_sum))
            v = b.fmul(b.sitofp(v, FLOATS), _strip(b, own_scales, strip, FLOATS))
            row_scale = broadcast(b, b.load(b.gep(a_scales, [I64(row)])))
            b.store(multiply_add(b, v, row_scale, b.load(output, align=4)), output, align=4)


def _expanding(codec: Codec, b: Any, *arguments: Any) -> None:
    codes, apart, zeros, zeros_stride, pairs, group, target = arguments
    with (
        _groups(b, codec, pairs, group) as (index, first, stop),
        cgutils.for_range(b, stop, start=first) as loop,
    ):
        own_zeros = _offset(b, zeros, zeros_stride, index)
        for start, strip in itertools.product(range(0, codec.step, STREAMS), range(ISA.strips)):
            step = b.add(b.mul(loop.index, I64(codec.parts)), I64(start // STREAMS))
            some = range(start, start + STREAMS)
            numbers = [_decoded(b, codec, codes, apart, loop.index, pair, strip) for pair in some]
            zero = _strip(b, own_zeros, strip, PAIRS) if codec.has_zeros else PAIRS(None)
            for stream, v in enumerate(numbers):
                b.store(b.sub(v, zero), _plane(b, target, I64(EXPANDED_APART), step, stream, strip), align=4)


def _dispatch(b: Any, name: str, key: Any, bodies: dict[int, Callable[..., None]], *arguments: Any) -> None:
    """Call the body that `key` names. Each is emitted once in a module, as a function."""
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    done = b.append_basic_block()
    cases = b.switch(key, done)
    for number, body in bodies.items():
        function = b.module.globals.get(f"{name}_{number}")
        if function is None:
            function = ir.Function(b.module, kind, f"{name}_{number}")
            function.linkage = "internal"
            function.attributes.add("noinline")
            body(inner := ir.IRBuilder(function.append_basic_block()), *function.args)
            inner.ret_void()
        b.position_at_end(case := b.append_basic_block())
        cases.add_case(I64(number), case)
        b.call(function, arguments)
        b.branch(done)
    b.position_at_end(done)


def _floating_tile(widths: range) -> Any:
    bodies: dict[int, Callable[..., None]] = {
        strips * TILE_ROWS + rows: partial(_floating, rows, strips) for strips in widths for rows in _HEIGHTS
    }

    def tile(
        b: Any,
        rows: int,
        strips: int,
        a: Activations,
        a_stride: int,
        panel: Words,
        panel_stride: int,
        pairs: int,
        c: Floats,
        c_stride: int,
        resume: bool,  # go on from the sums in `c`, and not from zero
        ahead: Words,  # prefetched meanwhile, `ahead_step` bytes for each pair
        ahead_step: int,
    ) -> None:
        arguments = a, a_stride, panel, panel_stride, pairs, c, c_stride, resume, ahead, ahead_step
        _dispatch(b, "floating_tile", b.add(b.mul(strips, I64(TILE_ROWS)), rows), bodies, *arguments)

    return primitive(tile)


cache_tile = _floating_tile(range(1, ISA.strips + 1))
bf16_tile = _floating_tile(range(ISA.strips, ISA.strips + 1))


@primitive
def fixed_tile(
    b: Any,
    codec: int,
    rows: int,  # up to DECODING_ROWS, unless the codec is INT16
    a: Halves,
    a_stride: int,
    a_scales: Floats,  # [rows]
    a_sums: Words,  # [groups, SUMMED_ROWS]: of each group of each row, for a codec that has zeros
    codes: Words,
    apart: int,  # words from one stream to the next
    scales: Floats,  # [groups, PANEL]
    zeros: Words,
    zeros_stride: int,
    pairs: int,
    group: int,  # pairs that have one scale
    c: Floats,  # [rows, PANEL]
    ahead: Words,  # prefetched meanwhile, `ahead_step` words for each step
    ahead_step: int,
) -> None:
    """A group's sums are exact integers, so its codes give the same bits as their expansion does."""
    bodies: dict[int, Callable[..., None]] = {
        number * TILE_ROWS + height: partial(_fixed, CODECS[number], height)
        for number in range(INT16, len(CODECS))
        for height in _HEIGHTS[: TILE_ROWS if number == INT16 else DECODING_ROWS]
    }
    operands = a, a_stride, a_scales, a_sums, codes, apart, scales, zeros, zeros_stride, pairs, group, c
    key = b.add(b.mul(codec, I64(TILE_ROWS)), rows)
    _dispatch(b, "fixed_tile", key, bodies, *operands, ahead, ahead_step)


@primitive
def expand(
    b: Any,
    codec: int,
    codes: Words,
    apart: int,
    zeros: Words,
    zeros_stride: int,
    pairs: int,
    group: int,
    target: Words,
) -> None:
    """Write the same numbers in INT16, with the streams EXPANDED_APART, for many tiles to read."""
    bodies: dict[int, Callable[..., None]] = {
        number: partial(_expanding, CODECS[number]) for number in range(INT16, len(CODECS))
    }
    _dispatch(b, "expand", codec, bodies, codes, apart, zeros, zeros_stride, pairs, group, target)
