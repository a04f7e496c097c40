"""Where a request is prepared: on the event loop if that is surely quick, and else in a thread.

Each kind of slow work has threads of its own, so that a crowd of hard grammars, or of images on a slow
host, delays only its own kind. Lanes that compute are narrow, which leaves the cores to the workers.
"""

import asyncio
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, Literal, TypeVar

from starlette.requests import ClientDisconnect, Request

from yoke.errors import OverloadedError
from yoke.server.body import parse_body, read_body
from yoke.server.reply import Json

Lane = Literal["text", "huge", "grammar", "image", "download"]
Result = TypeVar("Result")

_THREADS: dict[Lane, int] = {"text": 4, "huge": 2, "grammar": 4, "image": 4, "download": 32}
_INLINE_BYTES = 4096  # plain text of this size takes about a millisecond to prepare
_HUGE_BYTES = 2**20  # and of this size, about a second
MOST_WAITING_BYTES = 2**29  # of the bodies in one lane
_URL = re.compile(r"\s*https?:", re.IGNORECASE)
_CONVERSATION_FIELDS = ("messages", "input", "system")
_GRAMMAR_FIELDS = (  # by how their names begin
    "tools",
    "functions",
    "response_format",
    "structured_outputs",
    "structural_tag",
    "guided_",
    "bad_words",
    "text",  # the Responses API's format
    "output_",  # Anthropic's
)


class Lanes:
    def __init__(self, most_waiting: int, most_bytes: int) -> None:
        self._lanes = {name: _Threads(name, count, most_waiting) for name, count in _THREADS.items()}
        self._most_bytes = most_bytes

    async def prepare(self, request: Request, work: Callable[[Json], Result]) -> Result:
        """`work` on the request's body."""
        data = await read_body(request, self._most_bytes)
        if len(data) <= _INLINE_BYTES:
            body, lane = _sort(data)
            if lane == "text":
                return work(body)
        else:
            body, lane = await self._lanes[_by_size(data)].run(request, len(data), lambda: _sort(data))
        return await self._lanes[lane].run(request, len(data), lambda: work(body))


class _Threads:
    """Not a `ThreadPoolExecutor`, which would make Ctrl-C wait for a download to end."""

    def __init__(self, name: Lane, count: int, most_waiting: int) -> None:
        self._unstarted = [Thread(target=self._serve, name=f"yoke-{name}", daemon=True) for _ in range(count)]
        self._queue: SimpleQueue[Future[Any]] = SimpleQueue()
        self._wanted: dict[Future[Any], Callable[[], Any]] = {}  # the work whose client still waits
        self._places = count + most_waiting
        self._bytes = 0

    async def run(self, request: Request, size: int, work: Callable[[], Result]) -> Result:
        if len(self._wanted) >= self._places or self._bytes + size > MOST_WAITING_BYTES:
            raise OverloadedError("Too many requests like this one wait to be prepared. Try again later.")
        if self._unstarted:
            self._unstarted.pop().start()
        future: Future[Result] = Future()
        self._wanted[future] = work
        self._bytes += size
        self._queue.put(future)
        done = asyncio.wrap_future(future)
        left = asyncio.ensure_future(request.receive())  # after the body, only a disconnection can come
        try:
            await asyncio.wait((done, left), return_when=asyncio.FIRST_COMPLETED)
            if not done.done():
                raise ClientDisconnect
            return done.result()
        finally:
            del self._wanted[future]
            self._bytes -= size
            done.cancel()
            left.cancel()

    def _serve(self) -> None:
        while True:
            self._settle(self._queue.get())  # in a call of its own, so that an idle thread keeps no body

    def _settle(self, future: Future[Any]) -> None:
        if (work := self._wanted.get(future)) and future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # a panic in a Rust library is no `Exception`
                future.set_exception(error)


def _sort(data: bytes) -> tuple[Json, Lane]:
    body = parse_body(data)
    said = [body.get(name) for name in _CONVERSATION_FIELDS]
    if any(isinstance(value, dict) and _is_image(value) for value in _values(said)):
        linked = any(isinstance(value, str) and _URL.match(value) for value in _values(said))
        return body, "download" if linked else "image"
    constrained = any(value != [] and name.startswith(_GRAMMAR_FIELDS) for name, value in body.items())
    return body, "grammar" if constrained and len(data) < _HUGE_BYTES else _by_size(data)


def _by_size(data: bytes) -> Lane:
    return "text" if len(data) < _HUGE_BYTES else "huge"


def _is_image(part: Json) -> bool:
    """In any of the APIs."""
    kind = part.get("type")
    return (isinstance(kind, str) and "image" in kind) or "image_url" in part


def _values(roots: list[Any]) -> Iterator[Any]:
    stack = roots.copy()
    while stack:
        yield (value := stack.pop())
        if isinstance(value, dict):
            stack += value.values()
        elif isinstance(value, list):
            stack += value
