"""The one loop: take in messages, retire finished steps, keep the workers' queue full, and recover."""

import asyncio
import copy
import logging
import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from yoke.cluster.group import Group
from yoke.cluster.supervisor import Supervisor
from yoke.config import EngineConfig
from yoke.core.drafts import CARD_RIDGE, HOST_RIDGE
from yoke.core.flight import Flight
from yoke.core.grammar import GrammarThreads
from yoke.core.messages import Abort, Add, Capacity, Health, Rank, Snapshot, Update
from yoke.core.scheduler import Scheduler
from yoke.errors import EngineError, StartError, YokeError
from yoke.model_config import ModelConfig
from yoke.protocol import Allocate, Failed, StepResult

logger = logging.getLogger(__name__)

_STABLE_SECONDS = 300  # workers that last this long have done well, even if no request came
_GATHER_SECONDS = 0.002  # masks that are computed one after another are sent together


class StepLoop:
    def __init__(
        self, config: EngineConfig, model: ModelConfig, folder: Path, deliver: Callable[[list[Update]], None]
    ) -> None:
        self.health: Health = "starting"
        self._reports: deque[StepResult | Failed] = deque()
        self._woken = asyncio.Event()
        self._grammars = GrammarThreads(lambda: self._loop.call_soon_threadsafe(self._woken.set))
        self.scheduler = Scheduler(config, self._grammars.compute)
        self._config, self._deliver = config, deliver
        self._supervisor = Supervisor(config, model, folder, self._hear)
        self._seeds = random.Random(config.seed)
        self._restarts = 0  # in a row, without progress
        self._excused = False

    def receive(self, messages: Iterable[Add | Abort]) -> None:
        """At once, even with no workers: a recovery may take minutes, and clients give up meanwhile."""
        for message in messages:
            if isinstance(message, Add):
                self.scheduler.add(self._seeded(message))
            else:
                self.scheduler.end(message.request_id)
        self._woken.set()

    def snapshot(self, health: Health) -> Snapshot:
        """Only reads, so any thread may call it."""
        scheduler, pool, ranks = self.scheduler, self.scheduler.pool, []
        if workers := self._supervisor.workers:
            group, plan = workers[0], workers[0].plan
            for rank, worker in enumerate(workers[1]):
                device = "cpu" if plan.cards[rank] is None else f"cuda:{plan.cards[rank]}"
                own = "failed" if rank == group.culprit else health
                ranks.append(
                    Rank(rank, plan.nodes[rank], device, plan.shards[rank], worker.pid, worker.backend, own)
                )
        running, waiting = len(scheduler.running), len(scheduler.waiting)
        used = pool.size - pool.free if health == "ready" else 0
        return Snapshot(running, waiting, used, pool.size, copy.deepcopy(scheduler.counters), ranks)

    async def run(self, ready: Callable[[Capacity], None]) -> None:
        """Ends only by an error, or when it is cancelled."""
        self._loop, ending = asyncio.get_running_loop(), None
        try:
            group, sizes = await self._supervisor.start()
            self.health = "ready"
            ready(Capacity(sizes.max_model_len, sizes.blocks, self._config.block_size))
            while True:
                failure = await self._serve(group, sizes)
                self.health = "recovering"
                group, sizes = await self._restart(failure)
                self.health = "ready"
        except YokeError as error:
            ending = Failed.of(error)
            raise
        finally:
            self._supervisor.close(ending)
            self._grammars.close()

    async def _serve(self, group: Group, sizes: Allocate) -> Failed:
        """Returns when the group fails."""
        scheduler, reports, began = self.scheduler, self._reports, time.monotonic()
        ridge = HOST_RIDGE if group.plan.cards[0] is None else CARD_RIDGE
        scheduler.begin(sizes.blocks, len(group.plan.stages), group.config.max_num_batched_tokens, ridge)
        flights: deque[Flight] = deque()
        while True:
            updates: list[Update] = []
            while reports and isinstance(result := reports[0], StepResult):
                reports.popleft()
                updates += scheduler.retire(flights.popleft(), result)
            while not reports and len(flights) < group.plan.depth and (flight := scheduler.schedule()):
                flights.append(flight)
                group.submit(flight.step(group.epoch))
            for step, masks in scheduler.masks.collect().items():
                group.send_masks(step, masks)
            if updates:
                self._restarts, self._excused = 0, False
                self._deliver(updates)
            if reports and isinstance(failure := reports[0], Failed):
                reports.popleft()
                break
            await self._rest()

        if time.monotonic() - began > _STABLE_SECONDS:
            self._restarts = 0
        if blamed := scheduler.crash(flights, failure.message):
            self._deliver(blamed)
            # One bad request explains the crashes so far. If no token follows, the workers are at fault.
            if not self._excused:
                self._restarts, self._excused = 0, True
        return failure

    async def _rest(self) -> None:
        timer = self._loop.call_later(_GATHER_SECONDS, self._woken.set) if self._grammars.behind else None
        await self._woken.wait()
        self._woken.clear()
        if timer:
            timer.cancel()

    async def _restart(self, failure: Failed) -> tuple[Group, Allocate]:
        while self._restarts < self._config.max_restarts:
            logger.warning("%s Restarting the workers.", failure.message)
            self._restarts += 1
            self.scheduler.counters.restarts += 1
            try:
                return await self._supervisor.restart()
            except StartError as error:
                failure = Failed.of(error)
        raise EngineError(
            f"The workers failed after {self._restarts} restarts in a row without progress, "
            f"which is --max-restarts. The last failure: {failure.message}",
            failure.cause,
        )

    def _hear(self, report: StepResult | Failed) -> None:
        self._reports.append(report)
        self._woken.set()

    def _seeded(self, add: Add) -> Add:
        if add.sampler.seed is None:
            add.sampler = msgspec.structs.replace(add.sampler, seed=self._seeds.getrandbits(64))
        return add
