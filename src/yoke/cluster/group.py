"""The workers of one epoch. They start together, and when one fails, all are stopped."""

import asyncio
from collections.abc import Callable, Mapping
from typing import TypeVar

from tqdm import tqdm

from yoke.cluster.host import Host
from yoke.cluster.watchdog import Watchdog
from yoke.errors import StartError
from yoke.protocol import (
    Admission,
    Allocate,
    Chunk,
    Command,
    Failed,
    Heartbeat,
    Load,
    Loaded,
    Loading,
    Notice,
    Ready,
    Report,
    Step,
    StepResult,
)

Expected = TypeVar("Expected", Loaded, Ready)


class Group:
    """Once it is ready, `hear` gets each step's result in order, and at most one `Failed`, last."""

    def __init__(
        self, epoch: int, load: Load, hosts: Mapping[int, Host], hear: Callable[[StepResult | Failed], None]
    ) -> None:
        self.plan = load.plan
        self.culprit: int | None = None  # the rank that failed first, if that is known
        self._epoch, self._load, self._hear = epoch, load, hear
        self._hosts = {node: hosts[node] for node in self.plan.nodes}
        self._answers: asyncio.Queue[tuple[int, Loaded | Ready] | Failed] = asyncio.Queue()
        self._watchdog = Watchdog(len(self.plan.shards), load.config.worker_timeout, self._fail)
        self._submitted = self._answered = 0
        self._ready = self._stopped = False

    async def load(self) -> list[Loaded]:
        layers = sum(len(shard.layers) for shard in self.plan.shards)
        shown = "{l_bar}{bar}| {elapsed}<{remaining}"
        with tqdm(total=layers, desc="Loading weights", bar_format=shown, disable=None) as self._bar:
            for node, host in self._hosts.items():
                await host.launch(self.plan.ranks_on(node), self._route)
            self._broadcast(self._load)
            return await self._gather(Loaded)

    async def allocate(self, sizes: Allocate) -> list[Ready]:
        self._broadcast(sizes)
        ready = await self._gather(Ready)
        if self._stopped:  # between the last answer and now
            await self._gather(Ready)
        self._ready = True
        self._watchdog.serving()
        return ready

    def submit(self, admissions: list[Admission], chunks: list[Chunk]) -> None:
        self._broadcast(Step(self._epoch, self._submitted, admissions, chunks))
        self._submitted += 1
        self._watchdog.busy = True

    def stop(self) -> None:
        self._stopped = True
        self._watchdog.stop()
        for host in self._hosts.values():
            host.halt()

    def _broadcast(self, command: Command) -> None:
        for host in self._hosts.values():
            host.send(command)

    async def _gather(self, kind: type[Expected]) -> list[Expected]:
        answers: dict[int, Expected] = {}
        while len(answers) < len(self.plan.shards):
            answer = await self._answers.get()
            if isinstance(answer, Failed):
                raise StartError(answer.cause)
            rank, report = answer
            assert isinstance(report, kind)
            answers[rank] = report
        return [answers[rank] for rank in sorted(answers)]

    def _route(self, rank: int, report: Report) -> None:
        if self._stopped:
            return
        self._watchdog.heard(rank, report.progress if isinstance(report, Heartbeat) else None)
        match report:
            case StepResult():
                assert (report.epoch, report.number) == (self._epoch, self._answered)
                self._answered += 1
                self._watchdog.busy = self._answered < self._submitted
                self._hear(report)
            case Notice():
                self._broadcast(report)
            case Loading():
                self._bar.update()
            case Loaded() | Ready():
                self._answers.put_nowait((rank, report))
            case Failed():
                self._fail(rank, report.cause)

    def _fail(self, rank: int | None, cause: str) -> None:
        self.culprit = rank
        self.stop()
        (self._hear if self._ready else self._answers.put_nowait)(Failed(cause))
