"""Turns annotated Python functions into machine code, cached on disk.

Compiled code sees memory only as typed pointers, which can be indexed and added to. Nothing checks
bounds: shapes are checked when a call is recorded, and indices when a step is built.
"""

import functools
import hashlib
import inspect
import logging
import operator
import os
import tempfile
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from yoke.backends.cpu.isa import ISA

logger = logging.getLogger(__name__)

Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int64)]
Halves = Annotated[Any, types.CPointer(types.uint16)]  # bfloat16, or 16-bit fixed point
Words = Annotated[Any, types.CPointer(types.uint32)]  # pairs of those
Pointer = Annotated[Any, None]  # to anything; only for primitives

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_PLAIN = {int: types.int64, float: types.float32, bool: types.boolean, None: types.void}
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def _choose_cache() -> bool:
    """Numba overlooks edits to the files that a kernel imports, so the folder is named after them all.

    If it cannot be written, nothing is cached: Numba would turn to a folder that has no such name.
    """
    package = Path(__file__).parent
    sources = [*sorted(package.glob("*.py")), package.parent / "batch.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(numba.config.CACHE_DIR or Path(caches, "yoke"), f"kernels-{ISA.name}-{digest[:16]}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logger.warning("Cannot write to %s (%s), so each start compiles its kernels.", folder, error.strerror)
        return False
    numba.config.CACHE_DIR = str(folder)
    return True


_CACHED = _choose_cache()


def numba_type(annotation: Any) -> Any:
    return annotation.__metadata__[0] if typing.get_origin(annotation) is Annotated else _PLAIN[annotation]


def parameter_types(function: Callable[..., Any]) -> list[Any]:
    return [numba_type(parameter.annotation) for parameter in inspect.signature(function).parameters.values()]


def compiled(function: Callable[..., None]) -> Any:
    """An entry point with the C calling convention, compiled now unless it is cached."""
    return numba.cfunc(types.void(*parameter_types(function)), cache=_CACHED, **_OPTIONS)(function)


def helper(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def primitive(emit: Callable[..., Any]) -> Any:
    """A function for compiled code, given by the LLVM that it emits.

    `emit` takes an IR builder and then LLVM values. Its annotations are the types that callers see.
    """
    signature = inspect.signature(emit)
    declared = [numba_type(parameter.annotation) for parameter in list(signature.parameters.values())[1:]]

    @functools.wraps(emit)
    def typer(_context: Any, *given: Any) -> Any:
        if any(
            isinstance(want, types.CPointer) and want != got
            for want, got in zip(declared, given, strict=True)
        ):
            return None
        arguments = [want or got for want, got in zip(declared, given, strict=True)]
        result = numba_type(signature.return_annotation)
        return result(*arguments), lambda _context, builder, _signature, values: emit(builder, *values)

    return intrinsic(typer)


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a function of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


def at(b: Any, pointer: Any, kind: Any) -> Any:
    return b.bitcast(pointer, kind.as_pointer())


@type_callable(operator.iadd)
@type_callable(operator.add)
def _type_of_advanced_pointer(_context: Any) -> Any:
    return lambda pointer, count: pointer if isinstance(pointer, types.CPointer) else None


@lower_builtin(operator.iadd, types.CPointer, types.Integer)
@lower_builtin(operator.add, types.CPointer, types.Integer)
def _advance_pointer(_context: Any, b: Any, _signature: Any, arguments: Any) -> Any:
    return b.gep(arguments[0], [arguments[1]])


@primitive
def as_halves(b: Any, pointer: Pointer) -> Halves:
    return at(b, pointer, I16)


@primitive
def as_words(b: Any, pointer: Pointer) -> Words:
    return at(b, pointer, I32)


@primitive
def as_floats(b: Any, pointer: Pointer) -> Floats:
    return at(b, pointer, F32)


@primitive
def as_ints(b: Any, pointer: Pointer) -> Ints:
    return at(b, pointer, I64)
