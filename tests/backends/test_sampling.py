"""Both samplers against a textbook one that sorts, and against each other."""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from yoke.backends.batch import Batch
from yoke.backends.cpu import sampling
from yoke.backends.cpu.arena import Arena
from yoke.backends.cpu.team import Team
from yoke.backends.reference import sampling as reference
from yoke.protocol import NONE_ALLOWED, NOT_FINITE, Admission, Chunk
from yoke.sampling import Sampler
from yoke.worker.rows import RowTable

VOCAB = 701
PROMPT, OUTPUT = [3, 5, 5, 700], [5, 9, 9, 9, 20]


@pytest.fixture(scope="module")
def team():
    return Team(2, sampling.scratch_floats(VOCAB), Arena())


def draws_for(samplers):
    table = RowTable(Batch(1, len(samplers), 1, 16), VOCAB, 1, 16)
    for row, sampler in enumerate(samplers):
        table.admit(Admission(row, PROMPT + OUTPUT, len(PROMPT), sampler))
    return table.draws([Chunk(row, 8, 9, [], [], True, False) for row in range(len(samplers))])


def draw_on_cpu(team, logits, samplers, positions=1):
    """Each sampler draws from the same logits at that many positions."""
    draws = draws_for(samplers)
    draws = replace(draws, settings=draws.settings.repeat(positions))
    draws.settings["position"] += np.tile(np.arange(positions), len(samplers))
    tokens = np.empty(len(draws.settings), np.int64)
    padded = np.pad(logits, (0, 32), constant_values=np.nan)
    arrays = {name: getattr(draws, name) for name in draws.__slots__} | {"masks": draws.masks.view(np.uint16)}
    team.run(sampling.draw, len(tokens), logits=padded, stride=0, vocab=VOCAB, tokens=tokens, **arrays)
    return tokens.tolist()


def draw_on_reference(logits, samplers):
    draws = draws_for(samplers)
    with np.errstate(over="ignore"):
        return [reference.draw(torch.tensor(logits), setting, draws) for setting in draws.settings]


def textbook(logits, sampler):
    """The probability of each token that can be drawn."""
    values = {}
    for token, value in enumerate(logits.tolist()):
        if token in sampler.stop_tokens and len(OUTPUT) < sampler.min_tokens:
            continue
        if token not in (sampler.allowed_tokens or [token]):
            continue
        if any(tuple([*OUTPUT, token][-len(word) :]) == word for word in sampler.bad_words):
            continue
        value += sampler.logit_bias.get(token, 0)
        if token in PROMPT + OUTPUT:
            value = value / sampler.repetition_penalty if value > 0 else value * sampler.repetition_penalty
        value -= sampler.frequency_penalty * OUTPUT.count(token) + sampler.presence_penalty * (
            token in OUTPUT
        )
        values[token] = value
    order = sorted(values, key=values.get, reverse=True)
    if sampler.temperature < 1e-5:
        return {order[0]: 1}
    weights = {token: math.exp((values[token] - values[order[0]]) / sampler.temperature) for token in order}
    order = [token for token in order if weights[token] >= sampler.min_p][: sampler.top_k or None]
    kept, mass = {}, sum(weights[token] for token in order)
    for token in order:
        if not kept or sum(kept.values()) < sampler.top_p * mass:
            kept[token] = weights[token]
    return {token: weight / sum(kept.values()) for token, weight in kept.items()}


def some_logits(seed):
    logits = np.random.default_rng(seed).normal(0, 2, VOCAB).astype(np.float32)
    logits[PROMPT + OUTPUT] += 6
    return logits


SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 1e-30},
    {"temperature": 1e-4},
    {"temperature": 0, "repetition_penalty": 1e-38},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 2, "top_p": 0},
    {"temperature": 2, "top_k": 5},
    {"temperature": 2, "top_k": VOCAB},
    {"temperature": 1.5, "top_k": 300, "top_p": 0.6},
    {"min_p": 0.05, "top_p": 0.9},
    {"min_p": 1},
    {"repetition_penalty": 1.7, "logit_bias": {9: 3, 11: 8, 3: -100}},
    {"frequency_penalty": 0.9, "presence_penalty": -1},
    {"stop_tokens": frozenset(range(2, VOCAB)), "min_tokens": 6, "top_k": 9, "repetition_penalty": 2},
    {"stop_tokens": frozenset({3, 5}), "min_tokens": 5},
    {"allowed_tokens": frozenset({0, 15, 16, 17, 333, VOCAB - 1}), "temperature": 3, "logit_bias": {1: 100}},
    {"allowed_tokens": frozenset(range(1, VOCAB, 3)), "top_k": 4, "repetition_penalty": 2},
    {"bad_words": ((3,), (9, 20, 5), (9, 700), (700, *OUTPUT, 9)), "logit_bias": {3: 100}},
]


@pytest.mark.parametrize("settings", [s for s in SETTINGS if s.get("repetition_penalty") != 1e-38], ids=str)
def test_draws_follow_the_distribution(team, settings):
    logits, count = some_logits(0), 6000
    expected = textbook(logits, Sampler(**settings))
    samplers = [Sampler(seed=seed, **settings) for seed in range(100)]
    drawn = Counter(draw_on_cpu(team, logits, samplers, count // len(samplers)))
    assert set(drawn) <= set(expected)
    for token, chance in expected.items():
        assert abs(drawn[token] - count * chance) <= 4.5 * math.sqrt(count * chance) + 3


def test_both_back_ends_draw_the_same_tokens(team):
    rng = random.Random(0)
    for seed in range(10):
        samplers = [Sampler(seed=rng.getrandbits(64), choice=seed, **settings) for settings in SETTINGS]
        assert draw_on_cpu(team, some_logits(seed), samplers) == draw_on_reference(
            some_logits(seed), samplers
        )


@pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("token", [0, VOCAB - 1])
def test_logits_that_are_not_finite_give_no_token(team, fault, token):
    logits, samplers = some_logits(0), [Sampler(temperature=0), Sampler()]
    logits[token] = fault
    assert draw_on_cpu(team, logits, samplers) == draw_on_reference(logits, samplers) == [NOT_FINITE] * 2


def test_bans_that_leave_nothing_give_no_token(team):
    logits, samplers = some_logits(0), [Sampler(allowed_tokens=frozenset({4}), bad_words=((20, 4),))]
    assert draw_on_cpu(team, logits, samplers) == draw_on_reference(logits, samplers) == [NONE_ALLOWED]


@pytest.mark.parametrize("top", [0, 1, 20, VOCAB])
def test_scores(team, top):
    logits, tokens = some_logits(1), np.array([0, 9, VOCAB - 1])
    logprobs, standings = np.zeros((3, 1 + top), np.float32), np.zeros((3, 1 + top), np.int64)
    arrays = {"rows": np.zeros(3, np.int64), "tokens": tokens, "logprobs": logprobs, "standings": standings}
    team.run(sampling.score, 3, logits=np.pad(logits, (0, 32)), stride=0, vocab=VOCAB, top=top, **arrays)
    for token, logprob, standing in zip(tokens, logprobs, standings, strict=True):
        expected = reference.score(torch.tensor(logits), token, top)
        assert standing.tolist() == [expected.rank, *expected.top_tokens]
        assert logprob == pytest.approx([expected.logprob, *expected.top_logprobs], abs=1e-5)
