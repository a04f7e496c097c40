"""Keeps the engine full of a file's requests, and gives back their results in the file's order."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from yoke.batch.lines import Line
from yoke.batch.results import Result, failure, success
from yoke.config import EngineConfig
from yoke.core.messages import Update
from yoke.errors import RequestError, YokeError
from yoke.frontend.frontend import Frontend
from yoke.frontend.generation import Generation
from yoke.server.body import parse_body, served_name
from yoke.server.chat import ChatReply
from yoke.server.completions import CompletionReply
from yoke.server.reply import Reply, ReplyKind
from yoke.server.responses import ResponseReply

logger = logging.getLogger(__name__)

# Results wait behind the oldest unfinished line. Past this much of them and of open lines, no more are read.
MOST_HELD_BYTES = 128 << 20
_PREPARERS = 8  # threads, since a line may wait for an image

_KINDS: dict[str, ReplyKind] = {
    "/v1/chat/completions": ChatReply,
    "/v1/completions": CompletionReply,
    "/v1/responses": ResponseReply,
}


@dataclass
class _Slot:
    line: Line | None  # until there is a result
    result: Result | None = None


class Runner:
    """All its state belongs to the thread that calls `answer`. Other threads post it things to do."""

    def __init__(self, config: EngineConfig, names: tuple[str, ...]) -> None:
        self._names = names
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._frontend = Frontend(config, self._deliver)
        self._frontend.wait_ready()
        self._pool = ThreadPoolExecutor(_PREPARERS)
        self._slots: deque[_Slot] = deque()
        self._preparing: deque[tuple[_Slot, Future[Reply]]] = deque()
        self._sequences = self._held_bytes = 0

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._frontend.engine.close()

    def answer(self, lines: Iterator[Line]) -> Iterator[list[Result]]:
        """Raises if the engine fails for good. Its open lines then get no result, so a later run has them."""
        while True:
            while self._has_room() and (line := next(lines, None)):
                self._take(line)
            if not self._slots:
                return
            self._events.get()()
            ready = []
            while self._slots and (first := self._slots[0].result):
                self._slots.popleft()
                self._held_bytes -= len(first.data)
                ready.append(first)
            if ready:
                yield ready

    def _has_room(self) -> bool:
        """As many sequences wait as can run, so that a step never lacks one."""
        return (
            len(self._preparing) < _PREPARERS
            and self._sequences < 2 * self._frontend.config.max_num_seqs
            and self._held_bytes < MOST_HELD_BYTES
        )

    def _take(self, line: Line) -> None:
        self._slots.append(slot := _Slot(line))
        self._held_bytes += line.size
        future = self._pool.submit(self._prepare, line)
        self._preparing.append((slot, future))
        future.add_done_callback(lambda _: self._events.put(self._start_prepared))

    def _start_prepared(self) -> None:
        """In the file's order, on which the draws of --seed depend."""
        while self._preparing and self._preparing[0][1].done():
            self._start(*self._preparing.popleft())

    def _prepare(self, line: Line) -> Reply:
        if isinstance(entry := line.entry, RequestError):
            raise entry
        if entry.method.upper() != "POST":
            raise RequestError(f"method must be POST, not {entry.method!r:.100}.", "method")
        if not (kind := _KINDS.get(entry.url)):
            raise RequestError(f"url must be one of {', '.join(_KINDS)}, not {entry.url!r:.100}.", "url")
        body = parse_body(bytes(entry.body))
        body.pop("stream", None)
        return kind(self._frontend, body, served_name(body.get("model", ""), self._names))

    def _start(self, slot: _Slot, prepared: Future[Reply]) -> None:
        try:
            reply = prepared.result()
            wanted = sum(request.params.n for request in reply.requests)
            if wanted > (limit := self._frontend.config.max_num_queued_reqs):
                raise RequestError(
                    f"The request asks for {wanted} sequences, but --max-num-queued-reqs is {limit}.", "n"
                )
        except Exception as error:
            self._fail(slot, error)
            return
        generation: Generation = Generation(
            reply.requests,
            self._frontend.tokenizer,
            lambda: self._events.put(partial(self._finish, slot, reply, generation)),
            False,
        )
        self._sequences += wanted
        self._frontend.start([generation])

    def _deliver(self, updates: list[Update]) -> None:
        self._events.put(partial(self._frontend.apply, updates))

    def _finish(self, slot: _Slot, reply: Reply, generation: Generation) -> None:
        assert slot.line
        self._sequences -= len(generation.choices)
        if generation.error and (fatal := self._frontend.engine.failure):
            raise fatal
        try:
            if generation.error:
                raise generation.error
            self._settle(slot, success(slot.line, reply.whole(generation, generation.take())))
        except Exception as error:
            self._fail(slot, error)

    def _fail(self, slot: _Slot, error: Exception) -> None:
        assert slot.line
        if not isinstance(error, YokeError):
            logger.error("Line %d met an unexpected error.", slot.line.number, exc_info=error)
        self._settle(slot, failure(slot.line, error))

    def _settle(self, slot: _Slot, outcome: Result) -> None:
        assert slot.line
        self._held_bytes += len(outcome.data) - slot.line.size
        slot.line, slot.result = None, outcome
