"""A host starts, feeds and stops its workers. Every launcher comes down to a `LocalHost` on each."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

import msgspec

from yoke import resources
from yoke.cluster.process import WorkerProcess
from yoke.protocol import Command, Report, Station

Hear = Callable[[int, Report], None]  # takes a rank and what it reports

_SHARED_BYTES = 1 << 42  # an upper bound: only the pages that workers touch exist


class Offer(msgspec.Struct, frozen=True):
    """What a host has, while it runs no workers."""

    memory: int
    cores: int
    devices: int | None  # None leaves the number to the head


class Host(Protocol):
    offer: Offer

    async def launch(self, ranks: list[int], hear: Hear) -> None: ...

    def send(self, command: Command) -> None:
        """To each of its workers."""

    def halt(self) -> None:
        """Stop its workers, if it has any. They are not heard from again."""


class LocalHost:
    def __init__(self, folder: Path, devices: int | None, cores: int | None = None) -> None:
        self.offer = Offer(resources.free_memory(), cores or resources.usable_cores(), devices)
        self.address = "127.0.0.1"
        self.card: int | None = None
        self._folder = folder
        self._workers: list[WorkerProcess] = []

    async def launch(self, ranks: list[int], hear: Hear) -> None:
        cores = resources.cores()
        threads = max(1, min(self.offer.cores, len(cores)) // len(ranks))
        # The memory has no name, so it cannot outlive the workers, and /dev/shm's size does not matter.
        with open(os.memfd_create("yoke"), "wb") as memory:
            memory.truncate(_SHARED_BYTES)
            for index, rank in enumerate(ranks):
                cpus = resources.processors_for(index, len(ranks), cores)
                station = Station(rank, str(self._folder), threads, cpus, memory.fileno(), self.address)
                station.card = self.card
                self._workers.append(await WorkerProcess.start(station, partial(hear, rank)))

    def send(self, command: Command) -> None:
        for worker in self._workers:
            worker.send(command)

    def halt(self) -> None:
        for worker in self._workers:
            worker.kill()
        while self._workers:
            self._workers.pop().wait()
