"""The workers of one epoch, from their start to their end."""

import asyncio
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from yoke import resources
from yoke.cluster.capacity import check_context, size_cache
from yoke.cluster.process import WorkerProcess
from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.model_config import ModelConfig
from yoke.protocol import Allocate, Failed, Load, Loaded, Loading, Ready, Report, Step, StepResult
from yoke.shard import Shard, Span

logger = logging.getLogger(__name__)
Expected = TypeVar("Expected", bound=Report)


class Group:
    def __init__(
        self,
        config: EngineConfig,
        model: ModelConfig,
        folder: Path,
        hear: Callable[[StepResult | Failed], None],
    ) -> None:
        self._config, self._model, self._folder, self._hear = config, model, folder, hear
        self._reports: asyncio.Queue[Report] = asyncio.Queue()
        self._worker: WorkerProcess | None = None
        self._ready = False

    async def start(self) -> Allocate:
        config, model = self._config, self._model
        wanted = check_context(config, model)
        self._worker = await WorkerProcess.start(self._route)
        sizes = (model.layers, model.heads, model.kv_heads, model.mlp_width, model.vocab_size)
        threads = math.ceil(min(len(resources.cores()), resources.core_quota()))
        self._worker.send(
            Load(config, model, str(self._folder), Shard(*(Span(0, n) for n in sizes)), threads)
        )
        with tqdm(total=model.layers, desc="Loading weights", unit="layer", disable=None) as self._bar:
            loaded = await self._expect(Loaded)
        if loaded.unread:
            raise StartError(
                f"The checkpoint has tensors that the model does not use: {', '.join(loaded.unread[:5])}."
            )
        allocate = Allocate(*size_cache(config, model, [(loaded.free_bytes, loaded.token_bytes)]))
        if allocate.max_model_len < wanted:
            logger.warning("The context is reduced from %d to %d tokens", wanted, allocate.max_model_len)
        self._worker.send(allocate)
        await self._expect(Ready)
        self._ready = True
        return allocate

    def submit(self, step: Step) -> None:
        assert self._worker
        self._worker.send(step)

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()

    def _route(self, report: Report) -> None:
        if isinstance(report, Loading):
            self._bar.update()
        elif self._ready and isinstance(report, StepResult | Failed):
            self._hear(report)
        else:
            self._reports.put_nowait(report)

    async def _expect(self, kind: type[Expected]) -> Expected:
        report = await self._reports.get()
        if isinstance(report, Failed):
            raise StartError(report.cause)
        assert isinstance(report, kind)
        return report
