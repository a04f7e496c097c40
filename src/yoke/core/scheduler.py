"""Decides what each step computes.

There are no phases. A request has tokens that are known and positions that are computed, and a step
closes some of the gap. Prefill, its chunks, prefix hits, decode and drafts are all that.

    waiting --admit--> running --vacate--> leaving --its last step retires--> waiting, or gone

Steps may be in flight while the next is scheduled, so a row and its blocks are freed only after the
last step that uses them has retired. A step is scheduled on the bet that each before it brings one
token. Where that may not hold, the seat is `unsure`, and is wound back once its steps have retired.
"""

import bisect
import itertools
import math
import time
from collections.abc import Callable, Iterable
from operator import attrgetter

from yoke.config import EngineConfig
from yoke.core.blocks import BlockPool
from yoke.core.drafts import Drafter
from yoke.core.flight import Flight
from yoke.core.grammar import Grammar
from yoke.core.masks import MaskLedger
from yoke.core.messages import Add, Counters, Update
from yoke.core.request import Request, Seat
from yoke.core.results import take_result
from yoke.core.suspects import Suspects
from yoke.protocol import Chunk, StepResult

_rank = attrgetter("rank")


class Scheduler:
    def __init__(self, config: EngineConfig, compute: Callable[[Grammar], None] = Grammar.compute) -> None:
        """`compute` sees to it that a grammar is computed, now or later."""
        self.masks = MaskLedger(compute)
        self.requests: dict[int, Request] = {}
        self.waiting: list[Request] = []  # both in order of rank
        self.running: list[Request] = []
        self.counters = Counters()
        self.pool = BlockPool(0)
        self._config = config
        self._block_size = config.block_size
        self._caching = config.enable_prefix_caching
        self._max_rows = config.max_num_seqs
        self._suspects = Suspects()
        self._arrivals = itertools.count()

    def begin(self, blocks: int, stages: int, budget: int, ridge: int = 0) -> None:
        """Workers have started, with an empty cache.

        `budget` is the most tokens in a step, and `ridge` about how many cost no more than one.
        """
        self._drafter = Drafter(self._config, ridge)
        self._scheduled = 0
        self.pool = BlockPool(blocks)
        self._stages, self._budget = stages, budget
        self._rows = list(reversed(range(self._max_rows)))
        self._leaving = 0

    def crash(self, flights: Iterable[Flight], cause: str) -> list[Update]:
        """The workers are gone, and these steps with them. As in a preemption, every request waits again."""
        self.masks.forget(math.inf)
        for request in self.requests.values():
            request.seat = None
        self.running, self.waiting = [], sorted(self.requests.values(), key=_rank)
        error = f"This request was dropped after it twice crashed a worker while running alone. {cause}"
        guilty = self._suspects.judge(flights, self.waiting)
        for request in guilty:
            self.end(request.id)
        return [Update(request.id, [], finish="error", error=error) for request in guilty]

    def add(self, add: Add) -> None:
        request = self.requests[add.request_id] = Request(add, next(self._arrivals))
        bisect.insort(self.waiting, request, key=_rank)

    def end(self, request_id: int) -> None:
        """Forget a request, finished or not."""
        request = self.requests.pop(request_id, None)
        if request is None:
            return
        request.ended = True
        if request.seat is None:
            _remove(self.waiting, request)
        elif not request.seat.leaving:
            self._vacate(request)

    def schedule(self) -> Flight | None:
        """The next step, or None if nothing can be done until a step retires, or a request or mask comes."""
        for cleared in self._suspects.release():
            if cleared in self.running:
                self._vacate(cleared)
        load = max(-(-len(self.running) // self._stages), 1)
        self._drafting = self._drafter.open(load)
        if self._drafting and self._awaits_draft():
            return None
        flight = Flight(self._scheduled + 1)
        if (suspect := self._suspects.first) is None:
            self._fill(flight)
        elif suspect.seat:
            self._advance(suspect, flight)
        elif not self._leaving:
            self._admit(suspect, flight)
        if not (flight.chunks or flight.admissions):
            return None
        self._scheduled += 1
        self.counters.step_tokens += flight.tokens
        self.counters.step_sizes[max(flight.tokens - 1, 0).bit_length()] += 1
        return flight

    def retire(self, flight: Flight, result: StepResult) -> list[Update]:
        self.masks.forget(flight.number)
        updates, counters = [], self.counters
        for request, chunk in zip(flight.requests, flight.chunks, strict=True):
            seat = request.seat
            assert seat is not None
            update = None if request.ended else take_result(request, chunk, result, counters)
            if chunk.stop >= seat.publishes_at and not (request.ended or (update and update.error)):
                self._publish(request, seat, chunk)
            seat.steps -= 1
            if not seat.steps:
                self._settle(request, seat)
            if update is not None:
                updates.append(update)
                if update.finish:
                    self.end(request.id)
        return updates

    def _settle(self, request: Request, seat: Seat) -> None:
        """Its last step has retired."""
        if seat.leaving:
            self._leaving -= 1
            self._free(request, seat)
        elif seat.unsure:
            seat.issued = seat.admitted = len(request.tokens) - 1
            seat.unsure = False

    def _fill(self, flight: Flight) -> None:
        """In order of priority, and within one, those that run before those that wait."""
        admitting, waiting, budget = True, self.waiting, self._budget
        for request in self.running[:]:
            while waiting and admitting and waiting[0].priority < request.priority and flight.tokens < budget:
                admitting = self._admit(waiting[0], flight)
            if flight.tokens >= budget:
                return
            if not self._advance(request, flight):
                admitting = False
        while waiting and admitting and flight.tokens < budget:
            admitting = self._admit(waiting[0], flight)

    def _admit(self, request: Request, flight: Flight) -> bool:
        """Seat a waiting request, with blocks for all its tokens. False if it has to wait."""
        if flight.is_crowded:
            return False
        reusable = request.reusable // self._block_size if self._caching else 0
        hits = self.pool.cached_prefix(request.key(index, self._block_size) for index in range(reusable))
        if len(hits) < reusable and self._is_being_computed(request, len(hits)):
            return False
        count = self._blocks_for(len(request.tokens)) - len(hits)
        while not self._rows or (blocks := self.pool.take(count, hits)) is None:
            outranks = self.running and request.priority < self.running[-1].priority
            if not (outranks and self._preempt()):
                return False

        cached = len(hits) * self._block_size
        if request.arrived is not None:
            request.cached_tokens, request.queued = cached, time.monotonic() - request.arrived
            request.arrived = None
            self.counters.prefix_queries += request.prompt_length * self._caching
            self.counters.prefix_hits += cached
        row = self._rows.pop()
        request.seat = Seat(
            row,
            blocks,
            unsent=tuple(blocks),
            room=len(blocks) * self._block_size,
            admitted=len(request.tokens),
            issued=cached,
            publishes_at=cached + self._block_size,
        )
        _remove(self.waiting, request)
        bisect.insort(self.running, request, key=_rank)
        flight.admit(request, row)
        return self._advance(request, flight)

    def _is_being_computed(self, request: Request, index: int) -> bool:
        """Whether a running request is about to publish this block, as the first of `n` choices is."""
        key, stop = request.key(index, self._block_size), (index + 1) * self._block_size
        return any(
            other.seat
            and other.seat.publishes_at <= stop <= other.prompt_length
            and other.key(index, self._block_size) == key
            for other in self.running
        )

    def _advance(self, request: Request, flight: Flight) -> bool:
        """Give a running request its chunk of the step, if it needs one. False if blocks are short."""
        seat = request.seat
        if seat is None or seat.leaving:  # preempted earlier in this step
            return False
        if seat.unsure or (request.grammar and not self.masks.can_join(request, request.grammar, seat)):
            return True
        start, known = seat.issued, len(request.tokens)
        if start < known:
            if (chunk := self._known_chunk(request, seat, flight)) is None:
                return True
        elif self._stages == 1 and start < request.last_read:
            # A step in flight draws this token. The worker keeps it, and so can go on at once.
            chunk = Chunk(seat.row, start, start + 1, (), (), 1, False)
        else:
            return True
        stop = chunk.stop
        if stop > seat.room:
            while not self._grow(seat, stop):
                if not self._preempt() or request.seat is None:
                    return False
        if seat.unsent:
            chunk.blocks, seat.unsent = seat.unsent, ()
        if request.grammar and chunk.draws:
            draft = chunk.tokens[len(chunk.tokens) + 1 - chunk.draws :]
            self.masks.owe(flight.number, request, stop - len(draft), draft)
        if request.images:
            flight.show_images(request, seat, chunk)
        flight.chunks.append(chunk)
        flight.requests.append(request)
        flight.tokens += stop - start
        seat.issued = stop
        seat.steps += 1
        return True

    def _known_chunk(self, request: Request, seat: Seat, flight: Flight) -> Chunk | None:
        """Over tokens that the core has, and perhaps a guess at some more."""
        start, known, stages = seat.issued, len(request.tokens), self._stages
        if stages > 1 and known == start + 1 and len(flight.chunks) * stages >= len(self.running):
            return None  # requests that decode are spread over the steps in flight, to keep each stage busy
        end = start + self._budget - flight.tokens
        stop = min(known, end)
        tokens = tuple(request.tokens[start:stop]) if start >= seat.admitted else ()
        score_prompt = request.prompt_scores is not None and start < request.prompt_length - 1
        chunk = Chunk(seat.row, start, stop, tokens, (), int(stop == known < request.limit), score_prompt)
        if request.images and not flight.fits_images(request, chunk, self._budget):
            return None
        if self._drafting and tokens and chunk.draws and not seat.steps:
            # No request is preempted for a guess.
            end = min(end, seat.room + self.pool.free * self._block_size)
            if draft := self._drafter.draft(request, end - stop):
                chunk.tokens, chunk.stop, chunk.draws = tokens + draft, stop + len(draft), 1 + len(draft)
                seat.unsure = True
        return chunk

    def _grow(self, seat: Seat, stop: int) -> bool:
        if (blocks := self.pool.take(self._blocks_for(stop - seat.room))) is None:
            return False
        seat.blocks += blocks
        seat.unsent += tuple(blocks)
        seat.room = len(seat.blocks) * self._block_size
        return True

    def _awaits_draft(self) -> bool:
        """Whether to let the steps in flight retire first. A draft goes on from its request's last token.

        The device then idles for a message's round trip, which costs far less than a step without the
        request would. In a pipeline, every token makes that trip anyway.
        """
        return self._stages == 1 and any(
            seat.unsure or self._drafter.length(request)
            for request in self.running
            if (seat := request.seat) and seat.steps and seat.issued >= len(request.tokens)
        )

    def _publish(self, request: Request, seat: Seat, chunk: Chunk) -> None:
        """After a draw, the KV is sure only up to the request's last token."""
        size, computed = self._block_size, len(request.tokens) - 1 if chunk.draws else chunk.stop
        while seat.publishes_at <= computed and self._caching:
            index = seat.publishes_at // size - 1
            self.pool.publish(seat.blocks[index], request.key(index, size))
            seat.publishes_at += size

    def _preempt(self) -> bool:
        """Make room, at the cost of the last running request. False if the room comes only later."""
        if not self._leaving:
            self.counters.preemptions += 1
            self._vacate(self.running[-1])
        return not self._leaving

    def _vacate(self, request: Request) -> None:
        seat = request.seat
        assert seat is not None
        _remove(self.running, request)
        if seat.steps:
            seat.leaving = True
            self._leaving += 1
        else:
            self._free(request, seat)

    def _free(self, request: Request, seat: Seat) -> None:
        self.pool.release(seat.blocks)
        self._rows.append(seat.row)
        request.seat = None
        if not request.ended:
            bisect.insort(self.waiting, request, key=_rank)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)


def _remove(queue: list[Request], request: Request) -> None:
    del queue[bisect.bisect_left(queue, request.rank, key=_rank)]
