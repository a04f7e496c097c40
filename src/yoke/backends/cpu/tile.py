"""The micro-kernel, which serves linear layers, QK and PV:

    c[rows, 16 strips] (+)= a[rows, 2 pairs] @ b[pairs, 16 strips, 2]

`b` interleaves two consecutive steps of the sum, as the processors' paired products want. Each
output is summed in the order of the pairs whatever the tile's shape, so a row's result does not
depend on the rows beside it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from yoke.backends.cpu.isa import FEATURES, ISA
from yoke.backends.cpu.jit import F32, I8, I16, I32, I64, Floats, Pointer, Words, at, call, primitive
from yoke.backends.cpu.simd import FLOATS, INTS, LANES, broadcast, multiply_add, widen

TILE_ROWS = 6
STRIPS = ISA.strips
LINE = 64  # bytes in a cache line, and in a pair of a strip


def _pair(b: Any, a: Any) -> Any:
    return broadcast(b, b.load(at(b, a, I32), align=2))


def _widening(b: Any, a: Any, pairs: Any, sums: Any, half: int) -> Any:
    """float32 activations, bfloat16 weights."""
    return multiply_add(b, broadcast(b, b.load(b.gep(a, [I64(half)]))), widen(b, pairs, half), sums)


def _bf16_dot(b: Any, a: Any, pairs: Any, sums: Any, _: int) -> Any:
    x = _pair(b, a)
    if "avx512bf16" in FEATURES:
        halves = ir.VectorType(I16, 2 * LANES)
        return call(
            b,
            "llvm.x86.avx512bf16.dpbf16ps.512",
            FLOATS,
            sums,
            b.bitcast(pairs, halves),
            b.bitcast(x, halves),
        )
    for half in (1, 0):  # the instruction's definition
        sums = multiply_add(b, widen(b, x, half), widen(b, pairs, half), sums)
    return sums


def _integer_dot(b: Any, a: Any, pairs: Any, sums: Any, _: int) -> Any:
    """Two products a lane for the price of one float32 product: twice the peak rate of AVX2's FMA."""
    x = _pair(b, a)
    if "avx2" not in FEATURES:
        for shift in (INTS([16] * LANES), INTS([0] * LANES)):  # the instruction's definition
            sums = b.add(sums, b.mul(*(b.ashr(b.shl(v, shift), INTS([16] * LANES)) for v in (x, pairs))))
        return sums
    register, shorts = ir.VectorType(I32, 8), ir.VectorType(I16, 16)
    products = [
        call(
            b,
            "llvm.x86.avx2.pmadd.wd",
            register,
            *(b.bitcast(b.shuffle_vector(v, v, lanes), shorts) for v in (x, pairs)),
        )
        for lanes in (register(list(range(8))), register(list(range(8, 16))))
    ]
    return b.add(sums, b.shuffle_vector(*products, INTS(list(range(LANES)))))


@dataclass(frozen=True)
class _Form:
    step: Callable[[Any, Any, Any, Any, int], Any]
    passes: int  # over the tile, for each pair
    sums: Any


_FLOATING = _Form(_bf16_dot, 1, FLOATS) if ISA.bf16_dot else _Form(_widening, 2, FLOATS)
_FIXED = _Form(_integer_dot, 1, INTS)


def _fence(b: Any) -> None:
    """Emits nothing. It keeps LLVM from overlapping two passes, for which AVX2 has too few registers."""
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _define(module: Any, form: _Form, rows: int, strips: int, kind: Any) -> Any:
    """One shape as a function of its own, so that it has all the registers."""
    name = f"tile{form.step.__name__}_{rows}x{strips}"
    if name in module.globals:
        return module.globals[name]
    function = ir.Function(module, kind, name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    a, a_stride, panel, panel_stride, pairs, c, c_stride, resume, ahead, ahead_step = function.args
    b = ir.IRBuilder(function.append_basic_block())

    def offset(pointer: Any, stride: Any, count: Any, extra: Any) -> Any:
        return b.gep(b.gep(pointer, [b.mul(stride, count)]), [extra])

    cells = [(row, strip) for row in range(rows) for strip in range(strips)]
    outputs = {cell: at(b, offset(c, c_stride, I64(cell[0]), I64(cell[1] * LANES)), FLOATS) for cell in cells}
    sums = {cell: cgutils.alloca_once_value(b, form.sums(None)) for cell in cells}
    if form.sums is FLOATS:
        with b.if_then(resume):
            for cell in cells:
                b.store(b.load(outputs[cell], align=4), sums[cell])
    lefts = [b.gep(a, [b.mul(a_stride, I64(row))]) for row in range(rows)]
    with cgutils.for_range(b, pairs) as loop:
        # A short tile waits on memory, not on arithmetic, so it asks for every line.
        for line in range(strips if rows < 4 else 1):
            wanted = offset(at(b, ahead, I8), ahead_step, loop.index, I64(line * LINE))
            call(b, "llvm.prefetch.p0", ir.VoidType(), wanted, I32(0), I32(2), I32(1))
        for part in range(form.passes):
            columns = [
                b.load(at(b, offset(panel, panel_stride, loop.index, I64(strip * LANES)), INTS), align=4)
                for strip in range(strips)
            ]
            for row, strip in cells:
                left = b.gep(lefts[row], [b.mul(loop.index, I64(2))])
                b.store(form.step(b, left, columns[strip], b.load(sums[row, strip]), part), sums[row, strip])
            _fence(b)
    for cell in cells:
        result = b.load(sums[cell])
        b.store(result if form.sums is FLOATS else b.sitofp(result, FLOATS), outputs[cell], align=4)
    b.ret_void()
    return function


def _tile(form: _Form, widths: range) -> Any:
    def tile(
        b: Any,
        rows: int,
        strips: int,
        a: Pointer,
        a_stride: int,
        panel: Words,
        panel_stride: int,
        pairs: int,
        c: Floats,
        c_stride: int,
        resume: bool,  # go on from the sums in `c`; not for fixed point
        ahead: Words,  # prefetched meanwhile, `ahead_step` bytes for each pair
        ahead_step: int,
    ) -> None:
        assert a.type.pointee == (F32 if form.step is _widening else I16)
        arguments: list[Any] = [
            a,
            a_stride,
            panel,
            panel_stride,
            pairs,
            c,
            c_stride,
            resume,
            ahead,
            ahead_step,
        ]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        done = b.append_basic_block()
        shapes = b.switch(b.add(b.mul(strips, I64(TILE_ROWS)), rows), done)
        for width in widths:
            for height in range(1, TILE_ROWS + 1):
                b.position_at_end(case := b.append_basic_block())
                shapes.add_case(I64(width * TILE_ROWS + height), case)
                b.call(_define(b.module, form, height, width, kind), arguments)
                b.branch(done)
        b.position_at_end(done)

    return primitive(tile)


cache_tile = _tile(_FLOATING, range(1, STRIPS + 1))
weight_tile = _tile(_FIXED if ISA.fixed_point else _FLOATING, range(STRIPS, STRIPS + 1))
