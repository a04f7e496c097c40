"""A generation's life on one connection, from its start to its last byte or the client's leaving."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from yoke.frontend.async_frontend import AsyncFrontend
from yoke.frontend.choice import Delta
from yoke.frontend.generation import Generation
from yoke.server.errors import HttpError, describe
from yoke.server.reply import Reply

KEEP_ALIVE_SECONDS = 5
_INLINE_TOKENS = 1024

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
]


class Exchange:
    """An ASGI response. Nothing is sent before the requests are admitted, so a refusal has its own status."""

    def __init__(self, frontend: AsyncFrontend, reply: Reply) -> None:
        self._frontend = frontend
        self._reply = reply
        self._news = asyncio.Event()
        self._left = False  # the client has hung up
        self._silent = True  # nothing was sent since the last look

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._frontend.submit(self._reply.requests, self._news, self._reply.stream)
        helpers = [asyncio.create_task(self._abort_on_disconnect(receive, generation))]
        try:
            if self._reply.stream:
                headers = [(b"content-type", self._reply.STREAM_TYPE), *_STREAM_HEADERS]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                helpers.append(asyncio.create_task(self._keep_alive(send)))
                await self._stream(generation, send)
            elif body := await self._whole(generation):
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            for helper in helpers:
                helper.cancel()
            self._frontend.abort([generation])

    async def _whole(self, generation: Generation) -> bytes | None:
        await self._news.wait()
        if self._left:
            return None
        if generation.error:
            raise HttpError(*self._failure(generation.error))
        deltas = generation.take()
        if self._is_large(generation, deltas):
            return await asyncio.to_thread(self._reply.whole, generation, deltas)
        return self._reply.whole(generation, deltas)

    async def _stream(self, generation: Generation, send: Send) -> None:
        reply, news, done = self._reply, self._news, False
        if beginning := reply.beginning():
            await send({"type": "http.response.body", "body": beginning, "more_body": True})
        while not done:
            await news.wait()
            news.clear()
            if self._left:
                return
            done, deltas = generation.done, generation.take()
            if self._is_large(generation, deltas):
                body = await asyncio.to_thread(reply.events, generation, deltas)
            else:
                body = reply.events(generation, deltas)
            if done:
                body += self._ending(generation)
            elif not body:
                continue
            self._silent = False
            # This waits while the socket is full. Tokens gather meanwhile, and leave as one chunk.
            await send({"type": "http.response.body", "body": body, "more_body": not done})

    def _is_large(self, generation: Generation, deltas: list[Delta]) -> bool:
        """Whether writing the deltas on the event loop would hold the other streams up."""
        if generation.prompt_scores and any(delta.first for delta in deltas):
            return True
        alternatives = generation.requests[0].params.logprobs or 0
        return sum(len(delta.tokens) for delta in deltas) * (1 + alternatives) > _INLINE_TOKENS

    def _ending(self, generation: Generation) -> bytes:
        if generation.error:
            return self._reply.failure(*self._failure(generation.error))
        return self._reply.ending(generation)

    def _failure(self, error: Exception) -> tuple[int, str]:
        status, message, _ = describe(error)
        stopping = self._frontend.health == "closed" and not self._frontend.engine.failure
        return 503 if stopping else status, message

    async def _abort_on_disconnect(self, receive: Receive, generation: Generation) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._frontend.abort([generation])

    async def _keep_alive(self, send: Send) -> None:
        """Stops proxies and clients from giving up on a stream that is queued or paused."""
        while True:
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._silent:
                await send({"type": "http.response.body", "body": self._reply.KEEP_ALIVE, "more_body": True})
