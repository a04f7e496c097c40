"""The core as the front end sees it: a thread that takes messages and delivers updates."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from yoke.config import EngineConfig
from yoke.core.loop import StepLoop
from yoke.core.messages import Abort, Add, Capacity, Health, Snapshot, Update
from yoke.errors import EngineError, YokeError
from yoke.model_config import ModelConfig

logger = logging.getLogger(__name__)


class Engine:
    """Starts its workers in the background. `deliver` is called on the core's thread, once a step."""

    def __init__(
        self, config: EngineConfig, model: ModelConfig, folder: Path, deliver: Callable[[list[Update]], None]
    ) -> None:
        self.failure: YokeError | None = None
        self._deliver = deliver
        self._ready: Future[Capacity] = Future()
        self._steps = StepLoop(config, model, folder, deliver)
        self._lock = threading.RLock()  # orders `send` and the end, so that no request goes unanswered
        self._ended: str | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._steps.run(self._ready.set_result))
        self._thread = threading.Thread(target=self._run, name="yoke-core", daemon=True)
        self._thread.start()

    @property
    def health(self) -> Health:
        if self._ended:
            return "failed" if self.failure else "closed"
        return self._steps.health

    def snapshot(self) -> Snapshot:
        """Callable from any thread."""
        return self._steps.snapshot(self.health)

    def wait_ready(self) -> Capacity:
        return self._ready.result()

    def send(self, messages: Sequence[Add | Abort]) -> None:
        """Callable from any thread. Never blocks."""
        with self._lock:
            if not self._ended:
                self._loop.call_soon_threadsafe(self._steps.receive, messages)
                return
        self._refuse([message.request_id for message in messages if isinstance(message, Add)])

    def close(self) -> None:
        if threading.current_thread() is self._thread:  # a finalizer can run on any thread
            self._task.cancel()
            return
        with self._lock:
            if not self._ended:
                self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except YokeError as error:
            self.failure = error
        except Exception as error:
            logger.exception("The core failed")
            self.failure = EngineError(f"The core failed with {type(error).__name__}: {error}")
        with self._lock:
            self._ended = str(self.failure or "The engine was shut down.")
        if not self._ready.done():
            self._ready.set_exception(self.failure or EngineError(self._ended))
        self._loop.run_until_complete(self._wind_down())
        self._loop.close()

    async def _wind_down(self) -> None:
        """It runs after the callbacks of all that was sent before the end."""
        self._refuse(list(self._steps.scheduler.requests))
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _refuse(self, request_ids: list[int]) -> None:
        self._deliver(
            [Update(request_id, [], finish="error", error=self._ended) for request_id in request_ids]
        )
