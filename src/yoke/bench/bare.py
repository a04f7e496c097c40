"""The engine with no front end: token ids in and out, and none of the server's dependencies."""

import itertools
import queue
from collections.abc import Iterator, Sequence

from yoke.config import EngineConfig
from yoke.core.engine import Engine
from yoke.core.messages import Add, Update
from yoke.errors import EngineError
from yoke.hub import locate
from yoke.model_config import read_model_config
from yoke.sampling import Sampler


class BareEngine:
    def __init__(self, config: EngineConfig) -> None:
        """Returns when the engine is ready."""
        folder = locate(config)
        self.model = read_model_config(folder, config)
        self._updates: queue.SimpleQueue[list[Update]] = queue.SimpleQueue()
        self._ids = itertools.count()
        self._engine = Engine(config, self.model, folder, self._updates.put)
        self._engine.wait_ready()

    def stream(
        self, requests: Sequence[tuple[list[int], Sampler]], max_tokens: int
    ) -> Iterator[tuple[int, Update]]:
        """Each update with the index of its request, until all have finished."""
        adds = [Add(next(self._ids), prompt, max_tokens, sampler) for prompt, sampler in requests]
        self._engine.send(adds)
        unfinished = len(adds)
        while unfinished:
            for update in self._updates.get():
                if update.error:
                    raise EngineError(update.error)
                unfinished -= update.finish is not None
                yield update.request_id - adds[0].request_id, update

    def close(self) -> None:
        self._engine.close()
