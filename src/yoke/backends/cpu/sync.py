"""Atomic words, and a counter that threads or processes can wait on."""

import platform
from typing import Any

from llvmlite import ir

from yoke.backends.cpu.isa import FEATURES
from yoke.backends.cpu.jit import I32, I64, Ints, call, helper, primitive

_FUTEX = 202 if platform.machine() == "x86_64" else 98  # the number on ARM64, and on all newer ports
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
# A waiter spins while the wait is likely to be short, then offers its core to the server and its
# clients, and then sleeps, so that an idle engine costs nothing.
_SPINS, _YIELDS = 200, 400


@primitive
def read(b: Any, word: Ints) -> int:
    return b.load_atomic(word, "seq_cst", 8)


@primitive
def write(b: Any, word: Ints, value: int) -> None:
    b.store_atomic(value, word, "release", 8)


@primitive
def add(b: Any, word: Ints, amount: int) -> int:
    """Returns the new value."""
    return b.add(b.atomic_rmw("add", word, amount, "seq_cst"), amount)


@primitive
def replace(b: Any, word: Ints, old: int, new: int) -> bool:
    return b.extract_value(b.cmpxchg(word, old, new, "seq_cst", "seq_cst"), 1)


@primitive
def _pause(b: Any) -> None:
    if "sse2" in FEATURES:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


@primitive
def _give_way(b: Any) -> None:
    call(b, "sched_yield", I32)


@primitive
def _futex(b: Any, word: Ints, operation: int, value: int) -> None:
    call(b, "syscall", I64, I64(_FUTEX), word, operation, value, I64(0))


@helper
def wait(signal: Ints, seen: int) -> None:
    """Wait for the count to move on from `seen`. A signal is two words: its count and its sleepers."""
    for attempt in range(_SPINS + _YIELDS):
        if read(signal) != seen:
            return
        if attempt < _SPINS:
            _pause()
        else:
            _give_way()
    add(signal + 1, 1)
    while read(signal) == seen:
        _futex(signal, _FUTEX_WAIT, seen & 0xFFFFFFFF)
    add(signal + 1, -1)


@helper
def notify(signal: Ints) -> int:
    count = add(signal, 1)
    if read(signal + 1):
        _futex(signal, _FUTEX_WAKE, 2**31 - 1)
    return count
