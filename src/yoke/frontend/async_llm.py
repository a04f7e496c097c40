"""`AsyncLLM`: generation that streams, for asyncio programs."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from typing import Any, Self
from uuid import uuid4

from yoke.config import EngineConfig
from yoke.errors import EngineError, RequestError
from yoke.frontend.async_frontend import AsyncFrontend
from yoke.frontend.engine_args import EngineArgs
from yoke.frontend.generation import Generation
from yoke.frontend.outputs import OutputReader, RequestOutput
from yoke.frontend.params import RequestOutputKind, SamplingParams
from yoke.frontend.prompts import Prompt
from yoke.frontend.replies.tools import read_tools
from yoke.frontend.validator import Request
from yoke.keywords import engine_config

# Far more than there are cores: a thread may only be waiting for an image's server.
_VALIDATING_THREADS = 64


class AsyncLLM:
    """A loaded model that serves many coroutines at once. It is made and ended like `LLM`."""

    def __init__(self, model: str | PathLike[str] = EngineConfig.model, **settings: Any) -> None:
        self._frontend = AsyncFrontend(engine_config(model, settings))
        self._close = weakref.finalize(self, self._frontend.close)
        self._frontend.wait_ready()
        self._validating = ThreadPoolExecutor(_VALIDATING_THREADS, "yoke-validate")
        self._running: dict[str, Generation | None] = {}  # None while the prompt is being tokenized
        self._aborted_early: set[str] = set()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as they are made; the last is `finished`. Closing or cancelling it aborts the request."""
        validate = partial(self._frontend.validator.requests, [prompt], sampling_params, priority=priority)
        return self._stream(validate, request_id)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`generate` for the next turn of one conversation."""

        def validate() -> list[Request]:
            chat, offered = self._frontend.chat, read_tools(tools)
            prompt = chat.render(messages, tools=offered, variables=chat_template_kwargs)
            prompt["mm_processor_kwargs"] = mm_processor_kwargs or {}
            return self._frontend.validator.requests(
                [prompt],
                sampling_params,
                priority=priority,
                add_special_tokens=False,
                markers=chat.call_markers(offered),
            )

        return self._stream(validate, request_id)

    async def abort(self, request_id: str) -> None:
        """End a request with the finish reason "abort". An unknown id is ignored."""
        if generation := self._running.get(request_id):
            self._frontend.abort([generation])
        elif request_id in self._running:
            self._aborted_early.add(request_id)

    async def check_health(self) -> None:
        """Raises `EngineError` once the engine has failed or been shut down."""
        engine = self._frontend.engine
        if engine.health in ("failed", "closed"):
            raise engine.failure or EngineError("The engine has been shut down.")

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers' object."""
        return self._frontend.public_tokenizer

    def shutdown(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    async def _stream(
        self, validate: Callable[[], list[Request]], request_id: str | None
    ) -> AsyncGenerator[RequestOutput, None]:
        frontend, news = self._frontend, asyncio.Event()
        request_id = uuid4().hex if request_id is None else request_id
        if request_id in self._running:
            raise RequestError(f"request_id {request_id!r} is in use.", "request_id")
        self._running[request_id] = None
        try:
            [request] = await asyncio.wrap_future(self._validating.submit(validate))
            kind = request.params.output_kind
            generation = frontend.submit([request], news, stream=kind is not RequestOutputKind.FINAL_ONLY)
            self._running[request_id] = generation
            if request_id in self._aborted_early:
                frontend.abort([generation])
            reader = OutputReader(
                request_id, generation, frontend.tokenizer, kind is not RequestOutputKind.DELTA
            )
            while True:
                await news.wait()
                news.clear()
                output = reader.read()
                yield output
                if output.finished:
                    return
        finally:
            await self.abort(request_id)
            del self._running[request_id]
            self._aborted_early.discard(request_id)


AsyncLLMEngine = AsyncLLM  # its older name in vLLM
