"""The one loop: take in messages, retire finished steps, and keep the workers' queue full."""

import asyncio
import itertools
import random
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from yoke.cluster.group import Group
from yoke.config import EngineConfig
from yoke.core.messages import Abort, Add, Capacity, Health, Update
from yoke.core.scheduler import Flight, Scheduler
from yoke.errors import EngineError
from yoke.model_config import ModelConfig
from yoke.protocol import Failed, Step, StepResult

DEPTH = 2


class StepLoop:
    def __init__(
        self, config: EngineConfig, model: ModelConfig, folder: Path, deliver: Callable[[list[Update]], None]
    ) -> None:
        self.health: Health = "starting"
        self.inbox: deque[Add | Abort | StepResult | Failed] = deque()
        self._config, self._deliver = config, deliver
        self._group = Group(config, model, folder, self._hear)
        self._scheduler: Scheduler | None = None
        self._seeds = random.Random(config.seed)
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    def open_requests(self) -> list[int]:
        unseen = [message.request_id for message in self.inbox if isinstance(message, Add)]
        return [*(self._scheduler.requests if self._scheduler else ()), *unseen]

    async def run(self, ready: Callable[[Capacity], None]) -> None:
        try:
            sizes = await self._group.start()
            capacity = Capacity(sizes.max_model_len, sizes.blocks, self._config.block_size)
            self._scheduler = Scheduler(self._config, capacity)
            self.health = "ready"
            ready(capacity)
            await self._serve(self._scheduler)
        finally:
            self._group.stop()

    async def _serve(self, scheduler: Scheduler) -> None:
        flights: deque[Flight] = deque()
        numbers = itertools.count()
        while True:
            await self._woken.wait()
            self._woken.clear()
            updates: list[Update] = []
            while self.inbox:
                match message := self.inbox.popleft():
                    case StepResult():
                        updates += scheduler.retire(flights.popleft(), message)
                    case Add():
                        scheduler.add(self._seeded(message))
                    case Abort():
                        scheduler.end(message.request_id)
                    case Failed():
                        self._deliver(updates)
                        raise EngineError(message.cause)
            while len(flights) < DEPTH and (flight := scheduler.schedule()):
                flights.append(flight)
                self._group.submit(Step(0, next(numbers), flight.admissions, flight.chunks))
            if updates:
                self._deliver(updates)

    def _hear(self, report: StepResult | Failed) -> None:
        self.inbox.append(report)
        self.wake()

    def _seeded(self, add: Add) -> Add:
        if add.sampler.seed is None:
            add.sampler = msgspec.structs.replace(add.sampler, seed=self._seeds.getrandbits(64))
        return add
