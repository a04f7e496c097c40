"""Tells a hang from slow work."""

import asyncio
import math
from collections.abc import Callable

_START_PATIENCE = 4  # while a library loads, a worker cannot send its heartbeat


class Watchdog:
    """A group hangs when a worker falls silent, or when there is work and no worker advances.

    It counts its own wake-ups and reads no clock, so a pause of this process or machine is no hang.
    """

    def __init__(self, ranks: int, seconds: int, alarm: Callable[[int | None, str], None]) -> None:
        self.busy = True
        self._seconds, self._limit = seconds, seconds * _START_PATIENCE
        self._silence, self._progress = [0] * ranks, [0] * ranks
        self._stall = 0
        self._deadline = math.inf
        self._task = asyncio.create_task(self._watch(alarm))

    def serving(self) -> None:
        self.busy, self._limit = False, self._seconds

    def set_deadline(self, seconds: int | None) -> None:
        self._allowed, self._deadline = seconds, seconds or math.inf

    def heard(self, rank: int, progress: int | None) -> None:
        """`progress` is a heartbeat's. Any other report is progress in itself."""
        self._silence[rank] = 0
        if progress != self._progress[rank]:
            self._stall = 0
        if progress is not None:
            self._progress[rank] = progress

    def stop(self) -> None:
        self._task.cancel()

    async def _watch(self, alarm: Callable[[int | None, str], None]) -> None:
        while max(self._stall, *self._silence) <= self._limit and self._deadline >= 0:
            await asyncio.sleep(1)
            self._silence = [seconds + 1 for seconds in self._silence]
            self._deadline -= 1
            self._stall = self._stall + 1 if self.busy else 0
        rank = self._silence.index(max(self._silence))
        if self._deadline < 0:
            alarm(None, f"The workers' first collectives did not finish in {self._allowed} s.")
        elif self._silence[rank] > self._limit // 2:
            alarm(rank, f"Worker {rank} has not responded for {self._silence[rank]} s.")
        else:
            alarm(None, f"No worker has made progress for {self._limit} s.")
