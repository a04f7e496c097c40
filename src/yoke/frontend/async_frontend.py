"""The front end on an event loop, behind a bounded queue. `AsyncLLM` and the server both use it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from yoke.config import EngineConfig
from yoke.core.messages import Update
from yoke.errors import OverloadedError, RequestError
from yoke.frontend.frontend import Frontend
from yoke.frontend.generation import Generation
from yoke.frontend.validator import Request


class AsyncFrontend(Frontend):
    _STREAMS = True

    def __init__(self, config: EngineConfig) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._failed = asyncio.Event()
        super().__init__(config, self._deliver)

    def submit(self, requests: Sequence[Request], news: asyncio.Event, stream: bool) -> Generation:
        """Start the requests. `news` is set when there is something to read. The caller must `abort`."""
        self._bind()
        wanted, limit = sum(request.params.n for request in requests), self.config.max_num_queued_reqs
        if wanted > limit:
            raise RequestError(
                f"The request asks for {wanted} sequences, but --max-num-queued-reqs is {limit}.", "n"
            )
        if len(self._open) + wanted > limit:
            raise OverloadedError(
                f"The queue is full: {len(self._open)} sequences are unfinished and --max-num-queued-reqs "
                f"is {limit}. Try again later."
            )
        generation = Generation(requests, self.tokenizer, news.set, stream)
        self.start([generation])
        return generation

    async def wait_failed(self) -> None:
        """Returns when the engine has failed for good, and open requests have been told."""
        self._bind()
        if self.engine.health != "failed":
            await self._failed.wait()

    def _bind(self) -> None:
        """Updates follow the caller's loop, as a script may call `asyncio.run` more than once."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            if self._open and self._loop and not self._loop.is_closed():
                raise RuntimeError("This engine has open requests on another event loop.")
            self._loop = loop

    def _deliver(self, updates: list[Update]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # the loop has closed, and its readers with it
                self._loop.call_soon_threadsafe(self._receive, updates)

    def _receive(self, updates: list[Update]) -> None:
        self.apply(updates)
        if self.engine.health == "failed":
            self._failed.set()
