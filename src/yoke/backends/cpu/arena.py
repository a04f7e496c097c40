"""Memory for weights, caches and activations: zeroed, on huge pages, and touched only as it is used."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_STRETCH = 256 << 20
_LINE = 64


class Arena:
    """Hands out consecutive memory, so a kernel that prefetches past one matrix reaches the next."""

    def __init__(self, shared: int | None = None) -> None:
        """Processes that ask the same of one `shared` file, in the same order, get the same memory."""
        self._shared, self._mapped = shared, 0
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        taken = round_up(size, _LINE) + _LINE  # a vector may be loaded from an array's last element
        if taken > len(self._rest):
            length = round_up(max(taken, _STRETCH), mmap.PAGESIZE)
            if self._shared is None:
                memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            else:
                memory = mmap.mmap(self._shared, length, offset=self._mapped)
            self._mapped += length
            with contextlib.suppress(OSError):  # some kernels are built without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._rest = np.frombuffer(memory, np.uint8)
        array, self._rest = self._rest[:size], self._rest[taken:]
        return array.view(dtype).reshape(shape)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
