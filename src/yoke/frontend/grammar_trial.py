"""Tries a grammar in a process of its own, before the server compiles it.

llguidance bounds neither the time, the memory nor the stack of its compiler, and a few kilobytes of
grammar can take gigabytes. This file is also that process's program, so it imports nothing of Yoke's.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from queue import LifoQueue
from typing import ClassVar

SECONDS, MEMORY_BYTES, STACK_BYTES = 10, 2**30, 2**26
_AT_ONCE = 4


class Trials:
    """Safe to use from several threads. A process starts when it is first needed, and is used again."""

    def __init__(self, vocab_size: int, special: dict[int, str]) -> None:
        self._opening = json.dumps([vocab_size, special])
        self._idle: LifoQueue[_Process | None] = LifoQueue()
        for _ in range(_AT_ONCE):
            self._idle.put(None)

    def survives(self, source: str) -> bool:
        """Whether compiling ends within the limits, be it with an error."""
        process, kept = self._idle.get(), None
        try:
            if process is None or process.child.poll() is not None:
                process = _Process(self._opening)
            if process.answers(json.dumps(source)):
                kept = process
            return kept is not None
        finally:
            self._idle.put(kept)

    def close(self) -> None:
        """End the processes that are idle."""
        with self._idle.mutex:
            self._idle.queue[:] = [None] * len(self._idle.queue)


class _Process:
    def __init__(self, opening: str) -> None:
        self.child = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the parent
        )
        weakref.finalize(self, _end, self.child)
        if not self.answers(opening):
            raise ChildProcessError("The process that tries grammars did not start.")

    def answers(self, line: str) -> bool:
        assert self.child.stdin and self.child.stdout
        with suppress(BrokenPipeError):
            self.child.stdin.write(line.encode() + b"\n")
            self.child.stdin.flush()
        return bool(self.child.stdout.readline())


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    child.communicate()


class _Bytes:
    """A vocabulary that is quick to index: the model's special tokens, then one token for each byte."""

    bos_token_id: ClassVar[None] = None

    def __init__(self, size: int, special: dict[str, str]) -> None:
        self.tokens = [special.get(str(token), "").encode() for token in range(size)]
        self.tokens += [bytes([byte]) for byte in range(256)]
        self.special_token_ids = list(map(int, special))
        self.eos_token_id, self._first = self.special_token_ids[0], size

    def __call__(self, text: str | bytes) -> list[int]:
        return [self._first + byte for byte in (text.encode() if isinstance(text, str) else text)]


def _serve() -> None:
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    index = LLTokenizer(TokenizerWrapper(_Bytes(*json.loads(input()))))
    print(flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # processor time, whose signal ends the process
        LLMatcher(index, json.loads(line), log_level=0).compute_bitmask()
        print(flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()
