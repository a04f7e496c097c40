"""A host starts, feeds and stops its workers. Every launcher comes down to a `LocalHost` on each."""

import errno
import os
import resource
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Protocol

import msgspec

from yoke import resources
from yoke.cluster.process import WorkerProcess
from yoke.config import MAX_DEVICES, EngineConfig
from yoke.doctor.cards import Card, usable_cards
from yoke.protocol import Command, Failed, Parcel, Report, Station

Hear = Callable[[int, Report], None]  # takes a rank and what it reports

_SHARED_BYTES = 1 << 42  # an upper bound: only the pages that workers touch exist


class Offer(msgspec.Struct, frozen=True):
    """What a host has, while it runs no workers."""

    memory: int
    cores: int
    devices: int | None  # None leaves the number to the head
    # None, if it serves on the CPU. It is decoded before its sender is trusted, so it has a limit.
    cards: Annotated[list[Card], msgspec.Meta(max_length=MAX_DEVICES)] = []


class Host(Protocol):
    offer: Offer

    async def launch(self, ranks: Mapping[int, int | None], hear: Hear) -> None:
        """Start a worker for each rank, on the card of that index."""

    def send(self, command: Command) -> None:
        """To each of its workers, or a `Parcel` to the one that it names."""

    def halt(self) -> None:
        """Stop its workers, if it has any. They are not heard from again."""


class LocalHost:
    def __init__(self, config: EngineConfig, folder: Path, cores: int | None = None) -> None:
        cores = cores or resources.usable_cores()
        self.offer = Offer(resources.free_memory(), cores, config.node_devices, usable_cards(config))
        self.address = "127.0.0.1"
        self._folder = folder
        self._stamps = _stamps(folder)
        self._workers: list[WorkerProcess] = []

    async def launch(self, ranks: Mapping[int, int | None], hear: Hear) -> None:
        if changed := self._stamps.items() - _stamps(self._folder).items():
            message = (
                f"{min(changed)[0]} has changed since the start, and open requests need the same weights."
            )
            hear(min(ranks), Failed(message, "model-files-bad"))
            return
        try:
            await self._launch(ranks, hear)
        except OSError as error:
            cause = "too-few-files" if error.errno in (errno.EMFILE, errno.ENFILE) else "worker-crashed"
            hear(min(ranks), Failed(f"Cannot start {len(ranks)} workers: {error.strerror}.", cause))

    async def _launch(self, ranks: Mapping[int, int | None], hear: Hear) -> None:
        cores = resources.cores()
        threads = max(1, min(self.offer.cores, len(cores)) // len(ranks))
        used = sorted({card for card in ranks.values() if card is not None})
        cards = [self.offer.cards[card].uuid for card in used]
        # The memory has no name, so it cannot outlive the workers, and /dev/shm's size does not matter.
        with open(os.memfd_create("yoke"), "wb") as memory:
            limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
            memory.truncate(_SHARED_BYTES if limit == resource.RLIM_INFINITY else min(limit, _SHARED_BYTES))
            for index, (rank, card) in enumerate(ranks.items()):
                cpus = resources.processors_for(index, len(ranks), cores)
                own = None if card is None else used.index(card)
                station = Station(
                    rank, str(self._folder), threads, cpus, memory.fileno(), self.address, cards, own
                )
                self._workers.append(await WorkerProcess.start(station, partial(hear, rank)))

    def send(self, command: Command) -> None:
        for worker in self._workers:
            if not isinstance(command, Parcel) or command.rank == worker.rank:
                worker.send(command)

    def halt(self) -> None:
        for worker in self._workers:
            worker.kill()
        while self._workers:
            self._workers.pop().wait()


def _stamps(folder: Path) -> dict[Path, tuple[int, int]]:
    files = (
        path
        for suffix in ("safetensors", "bin")
        for path in folder.glob(f"*model*.{suffix}")
        if path.exists()
    )
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}
