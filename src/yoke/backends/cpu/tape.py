"""A recorded list of kernel calls: the CPU's counterpart of a CUDA graph."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype
from numpy.typing import DTypeLike, NDArray

from yoke.backends.batch import Indices
from yoke.backends.cpu.arena import Arena, round_up
from yoke.backends.cpu.jit import compiled, parameter_types
from yoke.backends.cpu.simd import PANEL

# The words of an entry. A kernel's address of zero ends a stretch.
ADDRESS, COUNT, BATCHED, TIMES, ARGUMENTS = range(5)
MAX_ARGUMENTS = 26
ENTRY = ARGUMENTS + MAX_ARGUMENTS

_ONE = np.ones(1, np.int64)


class Kernel:
    """A decorator. The function takes its job's number, its thread's scratch, then integers and pointers."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.code = compiled(function)
        self._name = function.__name__
        names = list(inspect.signature(function).parameters)
        self._parameters = [
            (name, as_dtype(kind.dtype) if isinstance(kind, types.CPointer) else None)
            for name, kind in zip(names[2:], parameter_types(function)[2:], strict=True)
        ]
        assert len(self._parameters) <= MAX_ARGUMENTS

    def words(self, arguments: dict[str, Any]) -> list[int]:
        """The arguments as the tape stores them. A pointer is an array of its type, or None."""
        assert len(arguments) == len(self._parameters), f"{self._name} was given {list(arguments)}"
        words = []
        for name, dtype in self._parameters:
            value = arguments[name]
            if dtype is not None and value is not None:
                assert value.dtype == dtype and _has_whole_rows(value), f"{self._name}: {name} is not {dtype}"
                value = value.ctypes.data
            words.append(value or 0)
        return words + [0] * (MAX_ARGUMENTS - len(words))


def _has_whole_rows(array: NDArray[Any]) -> bool:
    return array.flags.c_contiguous or (array.ndim == 2 and array.strides[1] == array.itemsize)


@dataclass(frozen=True)
class Jobs:
    """A call has ceil(count / batched) * times jobs. `count` is read as the call starts."""

    count: Indices | None = None  # None is one
    batched: int = 1
    times: int = 1


@dataclass(frozen=True, eq=False)
class Buffer:
    """An activation. It is no tensor, so a torch operation on it, which a tape would miss, raises."""

    array: NDArray[Any]  # [most rows, stride]
    width: int
    count: Indices  # of the rows in use, which changes from step to step

    @property
    def stride(self) -> int:
        return self.array.strides[0] // self.array.itemsize


class Tape:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._entries: list[list[int]] = []
        self._stretches: list[int | Callable[[], None]] = []
        self._held: list[Any] = []  # the arrays whose addresses are on the tape
        self._spare: dict[tuple[Any, ...], list[NDArray[Any]]] = {}

    def buffer(self, rows: int, width: int, dtype: DTypeLike, count: Indices) -> Buffer:
        """When the recording code lets go of a buffer, later calls reuse its memory, still in cache."""
        spare = self._spare.setdefault((rows, width, np.dtype(dtype)), [])
        array = spare.pop() if spare else self._arena.zeros((rows, round_up(width, PANEL)), dtype)
        buffer = Buffer(array, width, count)
        weakref.finalize(buffer, spare.append, array)
        return buffer

    def like(self, other: Buffer, width: int, dtype: DTypeLike) -> Buffer:
        return self.buffer(len(other.array), width, dtype, other.count)

    def call(self, kernel: Kernel, jobs: Jobs, /, **arguments: Any) -> None:
        count = _ONE if jobs.count is None else jobs.count
        header = [kernel.code.address, count.ctypes.data, jobs.batched, jobs.times]
        self._entries.append(header + kernel.words(arguments))
        self._held += [count, *arguments.values()]

    def interlude(self, function: Callable[[], None]) -> None:
        """Return to Python at this point of each replay, as a transfer over the network must."""
        self.stretches().append(function)

    def stretches(self) -> list[int | Callable[[], None]]:
        """Runs of entries, by their address, and the interludes between them."""
        if self._entries:
            self._held.append(words := np.array([*self._entries, [0] * ENTRY], np.int64))
            self._stretches.append(words.ctypes.data)
            self._entries.clear()
        return self._stretches
