"""The scheduler, driven against a model whose cache is checked on every read.

A slot of this cache holds the salt and the whole prefix that produced it, so any block that is shared
wrongly, freed early or never written shows at once.
"""

import random
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from yoke.config import EngineConfig
from yoke.core.messages import Add
from yoke.core.scheduler import Scheduler
from yoke.protocol import StepResult
from yoke.sampling import Sampler, Score

BLOCK = 4


def next_token(prefix, sampler):
    return hash((*prefix, sampler.seed)) % 11


def score(prefix):
    return Score(-(hash(tuple(prefix)) % 1000), 1, [], [])


def expected_reply(add):
    tokens = list(add.prompt)
    for _ in range(add.max_tokens):
        tokens.append(next_token(tokens, add.sampler))
        if tokens[-1] in add.sampler.stop_tokens:
            return tokens[len(add.prompt) :], "stop"
    return tokens[len(add.prompt) :], "length"


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    prompt_scores: list | None = None
    cached: int = 0
    finish: str | None = None


class Simulation:
    def __init__(self, blocks, depth=2, stages=1, **settings):
        self.config = SimpleNamespace(
            **vars(EngineConfig(**{"max_num_batched_tokens": 512} | settings)) | {"block_size": BLOCK}
        )
        self.blocks, self.depth, self.stages = blocks, depth, stages
        self.scheduler = Scheduler(self.config)
        self.begin()
        self.poison, self.crashed = set(), []
        self.adds, self.replies, self.finished, self.computed = {}, {}, [], 0

    def begin(self):
        self.scheduler.begin(self.blocks, self.stages, self.config.max_num_batched_tokens)
        self.flights, self.rows, self.cache = deque(), {}, {}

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
        while len(self.flights) < self.depth and (flight := self.scheduler.schedule()):
            assert flight.tokens <= self.config.max_num_batched_tokens
            self.flights.append(flight)
        assert self.flights or not self.scheduler.requests, "stuck"
        if not self.flights:
            return
        oldest = zip(self.flights[0].requests, self.flights[0].chunks, strict=True)
        if any(request.id in self.poison and chunk.sample for request, chunk in oldest):
            self.crash()
        else:
            flight = self.flights.popleft()
            self.take(self.scheduler.retire(flight, self.execute(flight)))

    def take(self, updates):
        for update in updates:
            reply = self.replies[update.request_id]
            assert not reply.finish
            reply.tokens += update.tokens
            reply.cached, reply.finish = update.cached_tokens, update.finish
            if update.prompt_scores is not None:
                assert reply.prompt_scores is None
                reply.prompt_scores = update.prompt_scores
            self.finished += [update.request_id] * bool(update.finish)

    def drain(self):
        for _ in range(20_000):
            if not self.flights and not self.scheduler.requests:
                assert self.scheduler.pool.free == self.scheduler.pool.size
                assert sorted(self.scheduler._rows) == list(range(self.config.max_num_seqs))
                return
            self.tick()
        pytest.fail("some request never ends")

    def execute(self, flight):
        result = StepResult(0, 0)
        for admission in flight.admissions:
            self.rows[admission.row] = (admission, list(admission.tokens), [])
        assert len({chunk.row for chunk in flight.chunks}) == len(flight.chunks)
        for request, chunk in zip(flight.requests, flight.chunks, strict=True):
            admission, tokens, blocks = self.rows[chunk.row]
            if chunk.tokens:
                tokens[chunk.stop - len(chunk.tokens) :] = chunk.tokens
            blocks += chunk.blocks
            assert chunk.stop <= len(tokens)
            for position in range(chunk.stop):
                slot = (blocks[position // BLOCK], position % BLOCK)
                content = (self.adds[request.id].cache_salt, tokens[: position + 1])
                if position >= chunk.start:
                    self.cache[slot] = content
                assert self.cache[slot] == content
            self.computed += chunk.stop - chunk.start
            if chunk.score_prompt:
                ends = range(chunk.start + 2, min(chunk.stop + 1, admission.prompt_length) + 1)
                result.prompt_scores[chunk.row] = [score(tokens[:end]) for end in ends]
            if chunk.sample:
                result.tokens[chunk.row] = next_token(tokens, admission.sampler)
                if self.stages == 1:  # the first stage of a pipeline never sees it
                    tokens.append(result.tokens[chunk.row])
        return result


@pytest.mark.parametrize("seed", range(150))
def test_every_request_ends_with_its_own_reply_and_nothing_leaks(seed):
    rng = random.Random(seed)
    blocks = rng.randint(2, 24)
    run = Simulation(
        blocks,
        depth=rng.randint(1, 4),
        stages=rng.choice([1, 1, 2, 3]),
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=rng.choice([1, 3, 7, 64]),
        enable_prefix_caching=rng.random() < 0.8,
    )
    stems = [rng.choices(range(11), k=blocks * BLOCK) for _ in range(2)]
    aborted = set()
    for _ in range(120):
        if rng.random() < 0.3:
            prompt = [*rng.choice(stems)[: rng.randrange(blocks * BLOCK)], rng.randrange(11)]
            sampler = Sampler(
                seed=rng.randrange(2),
                stop_tokens=frozenset(rng.sample(range(11), rng.randrange(2))),
                prompt_logprobs=rng.choice([None, None, 0]),
            )
            new = rng.randint(0, blocks * BLOCK - len(prompt))
            run.add(prompt, new, sampler, priority=rng.randrange(3), cache_salt=rng.choice(["", "", "other"]))
        if run.scheduler.requests and rng.random() < 0.05:
            aborted.add(victim := rng.choice(list(run.scheduler.requests)))
            run.scheduler.end(victim)
        if rng.random() < 0.01 and len(run.crashed) < 3:
            run.crash()
        run.tick()
    run.drain()

    for request_id, add in run.adds.items():
        reply, (tokens, finish) = run.replies[request_id], expected_reply(add)
        if request_id in aborted:
            assert (reply.tokens, reply.finish) == (tokens[: len(reply.tokens)], None)
            continue
        assert (reply.tokens, reply.finish) == (tokens, finish)
        scores = [score(add.prompt[:end]) for end in range(2, len(add.prompt) + 1)]
        assert reply.prompt_scores == (None if add.sampler.prompt_logprobs is None else scores)


def test_choices_compute_their_prompt_once():
    run = Simulation(100)
    replies = [run.add([1] * 41, 1, Sampler(seed=choice)) for choice in range(5)]
    run.drain()
    assert [reply.cached for reply in replies] == [0, 40, 40, 40, 40]
    assert run.computed == 41 + 4


@pytest.mark.parametrize(
    "limits", [{"blocks": 100, "max_num_seqs": 2}, {"blocks": 16}], ids=["rows", "blocks"]
)
def test_an_urgent_request_takes_the_place_of_running_ones(limits):
    run = Simulation(**limits)
    for token in range(4):
        run.add([token] * 24, 30)
    run.tick()
    run.add([9] * 24, 3, priority=-1)
    run.drain()
    assert run.finished[0] == 4


def test_equal_priorities_go_in_order_of_arrival():
    run = Simulation(10, max_num_seqs=3)
    for token in range(8):
        run.add([token] * 6, 20)
    run.drain()
    assert run.scheduler.counters.preemptions
    assert run.finished == list(range(8))


@pytest.mark.parametrize("seed", range(40))
def test_only_a_request_that_twice_crashed_alone_is_blamed(seed):
    rng = random.Random(seed)
    run = Simulation(30, stages=rng.randint(1, 2), depth=3, max_num_batched_tokens=rng.choice([5, 64]))
    for _ in range(8):
        run.add(rng.choices(range(11), k=rng.randint(1, 20)), 10)
    run.poison = set(rng.sample(range(8), 2))
    run.drain()
    for request_id, reply in run.replies.items():
        if request_id in run.poison:
            assert reply.finish == "error" and run.crashed.count({request_id}) >= 2
        else:
            assert (reply.tokens, reply.finish) == expected_reply(run.adds[request_id])
    assert len(run.crashed) <= 8


def test_a_pipeline_has_requests_in_every_stage():
    run = Simulation(100, stages=3, depth=4)
    for token in range(12):
        run.add([token] * 3, 20)
    for _ in range(10):
        run.tick()
    assert [len(flight.chunks) for flight in run.flights] == [4, 4]
