"""The real scheduler and two real runners in one thread, which a seed interleaves."""

import random
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from toy import VOCAB, ToyBackend, features

from yoke.config import EngineConfig
from yoke.core.messages import Add
from yoke.core.scheduler import Scheduler
from yoke.protocol import UNMASKED, Allocate
from yoke.sampling import Sampler
from yoke.worker.runner import Runner

BLOCK = 4


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list | None = None
    cached: int = 0
    finish: str | None = None
    error: str | None = None


class Simulation:
    """The second rank is an earlier stage, or else a peer that finishes its steps as late as it may.

    `depth` steps are in flight, of which a worker has launched up to `launches`. `punctuality` is the
    chance that a grammar is computed each time that it could be.
    """

    def __init__(self, blocks, depth=2, stages=1, launches=1, ridge=0, punctuality=1, rng=None, **settings):
        self.config = SimpleNamespace(
            **vars(EngineConfig(**{"max_num_batched_tokens": 512} | settings)) | {"block_size": BLOCK}
        )
        self.blocks, self.depth, self.stages, self.launches = blocks, depth, stages, launches
        self.ridge, self.punctuality, self.rng = ridge, punctuality, rng or random.Random(0)
        self.grammars = []
        self.scheduler = Scheduler(self.config, lambda grammar: self.grammars.append(grammar))
        self.poison, self.crashed, self.encoded, self.sent = set(), [], [], []
        self.adds, self.replies, self.finished = {}, {}, []
        self.computed = self.steps = self.most_in_flight = 0
        self.begin()

    def begin(self):
        self.scheduler.begin(self.blocks, self.stages, self.config.max_num_batched_tokens, self.ridge)
        self.flights, self.launched, self.lagging, self.masks, self.salts = deque(), deque(), deque(), {}, {}
        self.backends = [leader := ToyBackend(self.salts), ToyBackend(self.salts, leader)]
        load = SimpleNamespace(config=self.config, model=SimpleNamespace(vocab_size=VOCAB))
        self.runners = [
            Runner(
                backend,
                SimpleNamespace(allocate=lambda *_: None, sees=not rank, encode=self.encode),
                SimpleNamespace(speaks=not rank, after=rank and self.stages > 1),
                load,
                Allocate(self.blocks, self.blocks * BLOCK),
            )
            for rank, backend in enumerate(self.backends)
        ]

    def encode(self, image):
        self.encoded.append(image.pixels)
        return features(image)

    def crash(self):
        self.crashed.append({request.id for flight in self.flights for request in flight.requests})
        self.take(self.scheduler.crash(self.flights, "boom"))
        self.begin()

    def add(self, prompt, max_tokens, sampler=None, **options):
        add = Add(len(self.adds), prompt, max_tokens, sampler or Sampler(seed=0), **options)
        self.adds[add.request_id], self.replies[add.request_id] = add, Reply()
        self.scheduler.add(add)
        return self.replies[add.request_id]

    def tick(self):
        """Until one step has retired, or more."""
        self.serve()
        if not self.flights:
            assert self.grammars or not self.scheduler.requests, "stuck"
            self.compute()
            return
        oldest = self.flights[0]
        if any(r.id in self.poison and c.draws for r, c in zip(oldest.requests, oldest.chunks, strict=True)):
            self.crash()
            return
        while self.flights and self.flights[0] is oldest:
            if len(self.launched) < min(self.launches, len(self.flights)):
                self.launch(self.flights[len(self.launched)])
            else:
                self.finish()

    def drain(self):
        for _ in range(20_000):
            if not self.flights and not self.scheduler.requests:
                assert self.scheduler.pool.free == self.scheduler.pool.size
                assert sorted(self.scheduler._rows) == list(range(self.config.max_num_seqs))
                return
            self.tick()
        pytest.fail("some request never ends")

    def serve(self):
        """What the core's loop does when it is woken."""
        while len(self.flights) < self.depth and (flight := self.scheduler.schedule()):
            assert flight.tokens == sum(chunk.stop - chunk.start for chunk in flight.chunks)
            assert flight.tokens <= self.config.max_num_batched_tokens
            assert len({chunk.row for chunk in flight.chunks}) == len(flight.chunks)
            for request, chunk in zip(flight.requests, flight.chunks, strict=True):
                assert self.scheduler.pool._key_of.keys().isdisjoint(
                    request.seat.blocks[chunk.start // BLOCK :]
                )
            self.flights.append(flight)
        self.most_in_flight = max(self.most_in_flight, len(self.flights))
        for step, masks in self.scheduler.masks.collect().items():
            self.masks.setdefault(step, {}).update(masks)

    def compute(self):
        grammars, self.grammars = self.grammars, []
        for grammar in grammars:
            if self.rng.random() >= self.punctuality:
                self.grammars.append(grammar)
            else:
                grammar.compute()
                grammar._seconds = float(self.rng.random() >= self.punctuality)

    def launch(self, flight):
        for request, chunk in zip(flight.requests, flight.chunks, strict=True):
            self.salts[chunk.row] = self.adds[request.id].cache_salt
        self.sent += flight.pixels.values()
        self.computed += flight.tokens
        self.steps += 1
        launch = self.runners[0].launch(flight.step(0), self.catch_up)
        while len(self.lagging) >= self.launches:
            self.lagging.popleft().finish()
        self.lagging.append(self.runners[1].launch(flight.step(0)))
        self.launched.append((launch, [getattr(backend, "outputs", None) for backend in self.backends]))

    def catch_up(self, step, rows):
        while self.launched:
            self.finish()
        for _ in range(2):  # a grammar may first have to finish with an earlier step
            self.serve()
            self.compute()
        self.serve()
        masks = self.masks.get(step, {})
        assert self.punctuality < 1 or rows <= masks.keys(), "the worker would wait in vain"
        return masks

    def finish(self):
        flight, (launch, (first, second)) = self.flights.popleft(), self.launched.popleft()
        result, start = launch.finish(), 0
        for chunk in flight.chunks:
            tokens = slice(start, start := start + chunk.stop - chunk.start)
            void = result.checks.get(chunk.row, [result.tokens.get(chunk.row)])[0] == UNMASKED
            assert void or first[tokens] == second[tokens]
        self.take(self.scheduler.retire(flight, result))

    def take(self, updates):
        for update in updates:
            reply = self.replies[update.request_id]
            assert not reply.finish
            assert update.error or (update.queued is None) == bool(reply.tokens)
            reply.tokens += update.tokens
            reply.scores += update.scores or []
            reply.cached, reply.finish, reply.error = update.cached_tokens, update.finish, update.error
            if update.prompt_scores is not None:
                assert reply.prompt_scores is None
                reply.prompt_scores = update.prompt_scores
            self.finished += [update.request_id] * bool(update.finish)
