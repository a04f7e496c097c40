"""The threads that replay a tape, without the GIL.

One call is open at a time. Threads claim its jobs, and whoever finishes the last opens the next call.
No thread has a fixed share, so a thread that loses its core holds up at most the job in its hands.
"""

import ctypes
import threading
from typing import Any

import numpy as np
from llvmlite import ir

from yoke.backends.cpu import sync
from yoke.backends.cpu.arena import Arena
from yoke.backends.cpu.jit import I64, Floats, Ints, compiled, helper, primitive
from yoke.backends.cpu.tape import (
    ADDRESS,
    ARGUMENTS,
    BATCHED,
    COUNT,
    ENTRY,
    MAX_ARGUMENTS,
    TIMES,
    Jobs,
    Kernel,
    Tape,
)

# The words of a team's state. The signal that waiters watch has a cache line to itself.
_OPEN_CALL, _JOBS, _UNCLAIMED, _UNFINISHED, _OPENED = 0, 1, 2, 3, 16


@primitive
def _words_at(b: Any, address: int) -> Ints:
    return b.inttoptr(address, I64.as_pointer())


@primitive
def _invoke(b: Any, entry: Ints, job: int, scratch: Floats) -> None:
    """Every kernel is passed all the words. In the C convention, it ignores those that it does not take."""
    words = [
        b.load(b.gep(entry, [I64(index)]))
        for index in (ADDRESS, *range(ARGUMENTS, ARGUMENTS + MAX_ARGUMENTS))
    ]
    arguments: list[Any] = [job, scratch, *words[1:]]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    b.call(b.inttoptr(words[0], kind.as_pointer()), arguments)


@helper
def _open(state: Ints, address: int) -> None:
    """Open the first call from `address` on that has any jobs."""
    while True:
        entry = _words_at(address)
        if not entry[ADDRESS]:
            sync.write(state + _OPEN_CALL, 0)
            break
        jobs = -(-_words_at(entry[COUNT])[0] // entry[BATCHED]) * entry[TIMES]
        if jobs:
            state[_OPEN_CALL], state[_JOBS], state[_UNFINISHED] = address, jobs, jobs
            sync.write(state + _UNCLAIMED, jobs)
            break
        address += ENTRY * 8
    sync.notify(state + _OPENED)


@compiled
def _work(state: Ints, scratch: Floats, tape: int) -> None:
    """The leader brings a tape, and returns at its end. The others bring none, and never return."""
    if tape:
        _open(state, tape)
    while True:
        seen = sync.read(state + _OPENED)
        unclaimed = sync.read(state + _UNCLAIMED)
        if unclaimed:
            if sync.replace(state + _UNCLAIMED, unclaimed, unclaimed - 1):
                address = state[_OPEN_CALL]  # it stays open until this job is done
                _invoke(_words_at(address), state[_JOBS] - unclaimed, scratch)
                if not sync.add(state + _UNFINISHED, -1):
                    _open(state, address + ENTRY * 8)
        elif tape and not sync.read(state + _OPEN_CALL):
            return
        else:
            sync.wait(state + _OPENED, seen)


_enter = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(_work.address)


class Team:
    def __init__(self, size: int, scratch_floats: int, arena: Arena) -> None:
        self.size = size
        self._arena = arena
        self._state = arena.zeros((2 * _OPENED,), np.int64)
        self._scratch = [arena.zeros((scratch_floats,), np.float32) for _ in range(size)]
        for member in range(1, size):
            threading.Thread(target=self._work, args=(member, 0), name="yoke-team", daemon=True).start()

    @property
    def progress(self) -> int:
        """Changes with every job that is claimed."""
        return hash((self._state[_OPENED], self._state[_UNCLAIMED]))

    def replay(self, tape: Tape) -> None:
        for stretch in tape.stretches():
            if isinstance(stretch, int):
                self._work(0, stretch)
            else:
                stretch()

    def run(self, kernel: Kernel, jobs: int, /, **arguments: Any) -> None:
        """One call, now."""
        tape = Tape(self._arena)
        tape.call(kernel, Jobs(times=jobs), **arguments)
        self.replay(tape)

    def _work(self, member: int, tape: int) -> None:
        _enter(self._state.ctypes.data, self._scratch[member].ctypes.data, tape)
