"""The scheduler and the workers' step, together, on a toy model whose cache is checked on every read."""

import random

import pytest
from simulation import BLOCK, Simulation
from toy import EOS, VOCAB, ToyMatcher, expected_prompt_scores, expected_reply

from yoke.config import EngineConfig
from yoke.core.messages import Add
from yoke.core.scheduler import Scheduler
from yoke.image import Image
from yoke.protocol import StepResult
from yoke.sampling import Sampler


def random_images(rng, prompt):
    """Few places and few pictures, so that requests share some and differ in others."""
    images = []
    for start in sorted(rng.sample([1, 10, 19], rng.choice([0, 0, 1, 2]))):
        name = rng.choice([b"cat", b"dog"])
        image = Image(start, *{b"cat": (2, 4), b"dog": (3, 2)}[name], pixels=name, digest=name[::-1])
        images += [image] * (image.stop <= len(prompt))
    return tuple(images)


def random_request(rng, stems):
    prompt = [*rng.choice(stems)[: rng.randrange(len(stems[0]))], rng.randrange(VOCAB)]
    grammar = rng.choice([None, None, ToyMatcher(rng.randrange(100))])
    words = [tuple(rng.choices(range(VOCAB), k=rng.randint(1, 3))) for _ in range(rng.choice([0, 0, 12]))]
    sampler = Sampler(
        seed=rng.randrange(2),
        stop_tokens=frozenset([EOS] if grammar else rng.sample(range(VOCAB), rng.randrange(2))),
        min_tokens=rng.choice([0, 15]),
        allowed_tokens=rng.choice([None, None, frozenset(rng.sample(range(VOCAB), 6))]),
        bad_words=tuple(words),
        presence_penalty=rng.choice([0, 0, 1]),
        logprobs=rng.choice([None, 0, 1]),
        prompt_logprobs=rng.choice([None, None, 0]),
    )
    options = {"priority": rng.randrange(3), "cache_salt": rng.choice(["", "", "other"]), "grammar": grammar}
    new = rng.randint(0, len(stems[0]) - len(prompt))
    return prompt, new, sampler, options | {"images": random_images(rng, prompt)}


@pytest.mark.parametrize("seed", range(150))
def test_every_request_ends_with_its_own_reply_and_nothing_leaks(seed):
    rng = random.Random(seed)
    blocks = rng.randint(2, 24)
    run = Simulation(
        blocks,
        depth=rng.randint(1, 4),
        stages=rng.choice([1, 1, 2, 3]),
        launches=rng.randint(1, 2),
        ridge=rng.choice([0, 3, 64, 64]),
        punctuality=rng.choice([1, 0.9, 0.4]),
        rng=rng,
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=rng.choice([1, 3, 7, 64, 64]),
        enable_prefix_caching=rng.random() < 0.8,
    )
    stems = [rng.choices(range(VOCAB), k=blocks * BLOCK) for _ in range(2)]
    aborted = set()
    for _ in range(120):
        if rng.random() < 0.15:
            *arguments, options = random_request(rng, stems)
            run.add(*arguments, **options)
        if run.scheduler.requests and rng.random() < 0.03:
            aborted.add(victim := rng.choice(list(run.scheduler.requests)))
            run.scheduler.end(victim)
        if rng.random() < 0.01 and len(run.crashed) < 3:
            run.crash()
        run.tick()
    run.drain()

    for request_id, add in run.adds.items():
        reply, (tokens, finish, scores, cause) = run.replies[request_id], expected_reply(add)
        if request_id in aborted:
            assert (reply.tokens, reply.finish) == (tokens[: len(reply.tokens)], None)
            continue
        assert (reply.tokens, reply.finish) == (tokens, finish)
        assert reply.scores == ([] if add.sampler.logprobs is None else scores)
        assert cause in (reply.error or "")
        if add.sampler.prompt_logprobs is None:
            assert reply.prompt_scores is None
        elif tokens or not cause:
            assert reply.prompt_scores == expected_prompt_scores(add)


def test_a_mask_that_does_not_come_holds_up_only_its_own_request():
    run = Simulation(100, punctuality=0)
    guided = run.add([1, 2], 5, Sampler(seed=0, stop_tokens=frozenset([EOS])), grammar=ToyMatcher(0))
    plain = run.add([3, 4], 30)
    while not plain.finish:
        run.tick()
    assert run.steps == 30 and not guided.tokens
    run.punctuality = 1
    run.drain()
    assert (guided.tokens, guided.finish) == expected_reply(run.adds[0])[:2]


@pytest.mark.parametrize("launches", [1, 2])
def test_a_grammar_keeps_two_steps_in_flight_and_takes_part_in_each(launches):
    run = Simulation(100, launches=launches)
    reply = run.add([1, 2], 20, Sampler(seed=0, stop_tokens=frozenset([EOS])), grammar=ToyMatcher(0))
    run.drain()
    assert run.steps == len(reply.tokens) == 20 and run.most_in_flight == 2


@pytest.mark.parametrize(("requests", "drafts"), [(1, True), (3, True), (6, False)])
def test_drafts_save_steps_until_the_load_leaves_no_rows_to_spare(requests, drafts):
    run = Simulation(400, ridge=6)
    for token in range(requests):
        run.add([token] * 3, 200)
    run.drain()
    counters = run.scheduler.counters
    assert (
        counters.step_tokens
        == run.computed
        == requests * 202 + counters.draft_tokens - counters.accepted_tokens
    )
    assert run.steps < 140 if drafts else not counters.drafts


def test_an_image_is_sent_and_encoded_once_for_all_its_chunks_and_choices():
    run = Simulation(100, max_num_batched_tokens=8)
    images = (Image(1, 5, 6, b"cat", b"tac"), Image(33, 2, 5, b"dog", b"god"))
    replies = [run.add([1] * 44, 2, Sampler(seed=choice), images=images) for choice in range(3)]
    run.drain()
    assert [reply.cached for reply in replies] == [0, 40, 40]  # which is inside the second image
    assert run.encoded == [b"cat", b"dog"] and run.sent.count(b"cat") == 1


def test_a_step_encodes_no_more_of_images_than_its_budget():
    run = Simulation(200, max_num_batched_tokens=64)
    for _ in range(2):  # the second time, a prompt needs only the last token of its image
        for name in range(8):
            run.add([1] * 31, 1, images=(Image(0, 1, 29, bytes([name]), bytes([name])),))
        while run.scheduler.requests:
            run.encoded.clear()
            run.tick()
            assert len(run.encoded) <= 2
    assert [reply.cached for reply in run.replies.values()] == [0] * 8 + [28] * 8


def test_the_choices_of_a_long_cached_prompt_are_admitted_a_few_at_a_time():
    scheduler = Scheduler(EngineConfig())
    scheduler.begin(1000, 1, 2**16)
    for choice in range(40):
        scheduler.add(Add(choice, [1] * 40_001, 1, Sampler(choice=choice)))
    admitted = []
    while flight := scheduler.schedule():
        admitted.append(len(flight.admissions))
        scheduler.retire(flight, StepResult(0, flight.number, {chunk.row: 1 for chunk in flight.chunks}))
    assert admitted == [1, 14, 14, 11]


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
            assert (reply.tokens, reply.finish) == expected_reply(run.adds[request_id])[:2]
    assert len(run.crashed) <= 8


def test_a_pipeline_has_requests_in_every_stage():
    run = Simulation(100, stages=3, depth=4)
    for token in range(12):
        run.add([token % VOCAB] * 3, 20)
    for _ in range(10):
        run.tick()
    assert [len(flight.chunks) for flight in run.flights] == [4, 4]
