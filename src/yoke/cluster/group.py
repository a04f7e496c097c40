"""The workers of one epoch. They start together, and when one fails, all are stopped."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec
from tqdm import tqdm

from yoke.cluster.host import Host
from yoke.cluster.watchdog import Watchdog
from yoke.errors import StartError
from yoke.protocol import (
    Allocate,
    Command,
    Failed,
    Heartbeat,
    Load,
    Loaded,
    Loading,
    Masks,
    Notice,
    Pixels,
    Probing,
    Proceed,
    Proved,
    Ready,
    Report,
    Step,
    StepResult,
)
from yoke.workarounds import STAGED

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer", Proved, Loaded, Ready, StepResult)
_REMINDER_SECONDS = 20
_CONNECT_PATIENCE = 8  # loading its kernels can take a healthy NCCL a minute


class Group:
    """Once it is ready, `hear` gets each step's result in order, and at most one `Failed`, last."""

    def __init__(
        self, epoch: int, load: Load, hosts: Mapping[int, Host], hear: Callable[[StepResult | Failed], None]
    ) -> None:
        self.plan, self.config = load.plan, load.config
        self.uses_nccl = (
            self.plan.cards[0] is not None and len(self.plan.cards) > 1 and STAGED not in load.workarounds
        )
        self.culprit: int | None = None  # the rank that failed first, if that is known
        self.epoch, self._load, self._hear = epoch, load, hear
        self._hosts = {node: hosts[node] for node in self.plan.nodes}
        self._answers: asyncio.Queue[tuple[int, Report]] = asyncio.Queue()
        self._watchdog = Watchdog(len(self.plan.shards), load.config.worker_timeout, self._hung)
        self._probing: dict[int, str] = {}  # what each rank is trying
        self._unanswered: deque[int] = deque()  # steps
        self._proved = self._ready = self._stopped = False

    async def prove(self) -> list[Proved]:
        """Start the workers, and have them try their devices and collectives."""
        for node, host in self._hosts.items():
            await host.launch({rank: self.plan.cards[rank] for rank in self.plan.ranks_on(node)}, self._route)
        if self._stopped:  # one failed meanwhile, and some were started after the rest had been stopped
            self.stop()
        proved = await self._ask(self._load, Proved, "start and pass the pre-flight")
        self._proved = True
        self._watchdog.set_deadline(None)
        return proved

    async def load(self) -> list[Loaded]:
        vision = self._load.model.vision
        layers = sum(len(shard.layers) for shard in self.plan.shards) + (vision.layers if vision else 0)
        shown = "{l_bar}{bar}| {elapsed}<{remaining}"
        with tqdm(total=layers, desc="Loading weights", bar_format=shown, disable=None) as self._bar:
            return await self._ask(Proceed(), Loaded, "load their weights")

    async def allocate(self, sizes: Allocate) -> list[Ready]:
        ready = await self._ask(sizes, Ready, "prepare their kernels")
        self._unanswered.append(0)  # the last self-test: a step with nothing in it
        await self._ask(Step(self.epoch, 0), StepResult, "answer an empty step", answers=1)
        self._ready = True
        self._watchdog.serving()
        return ready

    def submit(self, step: Step) -> None:
        """The first rank has the vision encoder."""
        for digest, pixels in step.pixels.items():
            self._send(Pixels(0, digest, pixels))
        self._broadcast(msgspec.structs.replace(step, pixels={}))
        self._unanswered.append(step.number)
        self._watchdog.busy = True

    def send_masks(self, step: int, rows: dict[int, list[bytes]]) -> None:
        self._send(Masks(self.plan.stages[-1].start, step, rows))

    def stop(self) -> None:
        self._stopped = True
        self._watchdog.stop()
        for host in self._hosts.values():
            host.halt()

    def _send(self, parcel: Pixels | Masks) -> None:
        self._hosts[self.plan.nodes[parcel.rank]].send(parcel)

    def _broadcast(self, command: Command) -> None:
        for host in self._hosts.values():
            host.send(command)

    async def _ask(self, command: Command, kind: type[Answer], task: str, answers: int = 0) -> list[Answer]:
        """Every worker's answer, in the order of rank, or the first `answers` of them."""
        self._broadcast(command)
        found: dict[int, Answer] = {}
        while len(found) < (answers or len(self.plan.shards)) or self._stopped:
            try:
                rank, report = await asyncio.wait_for(self._answers.get(), _REMINDER_SECONDS)
            except TimeoutError:
                late = [str(rank) for rank in range(len(self.plan.shards)) if rank not in found]
                logger.info("Waiting for these workers to %s: %s.", task, ", ".join(late))
                continue
            if isinstance(report, Failed):
                raise StartError(report.message, report.cause or "worker-crashed")
            assert isinstance(report, kind)
            found[rank] = report
        return [found[rank] for rank in sorted(found)]

    def _route(self, rank: int, report: Report) -> None:
        if self._stopped:
            return
        self._watchdog.heard(rank, report.progress if isinstance(report, Heartbeat) else None)
        match report:
            case StepResult():
                number = self._unanswered.popleft()
                assert (report.epoch, report.number) == (self.epoch, number)
                self._watchdog.busy = bool(self._unanswered)
                self._pass_on(rank, report)
            case Notice():
                self._broadcast(report)
            case Probing():
                self._probing[rank] = report.subject
                # A card that waits in a collective keeps a processor busy, so only a deadline shows it.
                if len(self._probing) == len(self.plan.shards):
                    patience = (
                        _CONNECT_PATIENCE if "connecting" in self._probing.values() else 1 + self.uses_nccl
                    )
                    self._watchdog.set_deadline(self.config.worker_timeout * patience)
            case Loading():
                self._bar.update()
            case Proved() | Loaded() | Ready():
                self._answers.put_nowait((rank, report))
            case Failed():
                self._fail(rank, Failed(report.message, report.cause or self._cause_of(rank, report.message)))

    def _cause_of(self, rank: int, message: str) -> str:
        """For an error that the worker could not name: by its words, or else by when it came."""
        from yoke.doctor.diagnosis import root_cause  # its table is needed only now

        trying = None if self._proved or self.plan.cards[rank] is None else self._probing.get(rank)
        if trying == "graphs":
            return "nccl-no-graph-capture"
        return root_cause(message) or ("collectives-failed" if trying else "worker-crashed")

    def _hung(self, rank: int | None, message: str) -> None:
        cause = "worker-hung"
        if rank is None and not self._proved and len(self._probing) == len(self.plan.shards):
            if "graphs" in self._probing.values():
                cause = "nccl-no-graph-capture"
            elif "connecting" in self._probing.values():
                cause = "collectives-failed"
            elif len(self._hosts) > 1:
                cause = "collectives-failed" if self.uses_nccl else "peer-port-blocked"
            elif self.uses_nccl:
                cause = "p2p-broken"
        self._fail(rank, Failed(message, cause))

    def _fail(self, rank: int | None, failed: Failed) -> None:
        self.culprit = rank
        self.stop()
        self._pass_on(0, failed)

    def _pass_on(self, rank: int, report: StepResult | Failed) -> None:
        if self._ready:
            self._hear(report)
        else:
            self._answers.put_nowait((rank, report))
