"""Throughput over the last ten seconds, and its line in the log."""

import asyncio
import logging
import time

from yoke.frontend.frontend import Frontend
from yoke.server.tally import Tally

logger = logging.getLogger(__name__)

WINDOW_SECONDS = 10


class Pace:
    """Its clock runs only while there is work, so an idle server sleeps and prints nothing."""

    def __init__(self, frontend: Frontend, tally: Tally, log: bool) -> None:
        self.prompt_rate = self.generation_rate = 0.0  # tokens a second
        self._frontend, self._tally, self._log = frontend, tally, log
        self._task: asyncio.Task[None] | None = None

    def wake(self) -> None:
        """A request is about to start."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._measure())

    async def _measure(self) -> None:
        tally = self._tally
        while True:
            began, prompt, generated = time.monotonic(), tally.prompt_tokens, tally.generated_tokens
            await asyncio.sleep(WINDOW_SECONDS)
            seconds = time.monotonic() - began
            self.prompt_rate = (tally.prompt_tokens - prompt) / seconds
            self.generation_rate = (tally.generated_tokens - generated) / seconds
            if not (self.prompt_rate or self.generation_rate or self._frontend.open_sequences):
                return
            if self._log:
                self._report()

    def _report(self) -> None:
        engine = self._frontend.engine.snapshot()
        logger.info(
            f"Prompt: {self.prompt_rate:.1f} tokens/s. Generation: {self.generation_rate:.1f} tokens/s. "
            f"Running: {engine.running}. Waiting: {engine.waiting}. "
            f"KV cache: {engine.blocks_used / max(engine.blocks, 1):.1%}. "
            f"Prefix hits: {engine.counters.prefix_hits / max(engine.counters.prefix_queries, 1):.1%}."
        )
