"""The card draws the tokens that the reference draws, and gives them the same scores."""

import math

import numpy as np
import pytest
import torch

from yoke.backends.batch import Batch, stand_in
from yoke.backends.cuda import sampling
from yoke.backends.reference import sampling as reference
from yoke.protocol import NOT_FINITE, Admission, Chunk
from yoke.sampling import Sampler
from yoke.worker.rows import RowTable

pytestmark = pytest.mark.triton

VOCAB = 8501  # three parts, the last one short
PROMPT, OUTPUT = [3, 5, 5, 8500], [5, 4200, 9, 9, 4200]
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 1e-4},
    {"temperature": 1e300, "min_tokens": 6, "stop_tokens": frozenset(range(5000))},
    {"temperature": 0, "repetition_penalty": 1e-38},
    {"temperature": 0, "frequency_penalty": 2, "logit_bias": {4200: 1}},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 3, "top_p": 0.3},
    {"temperature": 2, "top_p": 0},
    {"temperature": 9, "top_k": 5},
    {"temperature": 9, "top_k": 3000, "top_p": 0.9},
    {"temperature": 9, "top_k": VOCAB},
    {"temperature": 4, "min_p": 0.2, "top_p": 0.9},
    {"min_p": 1},
    {"repetition_penalty": 1.7, "logit_bias": {9: 3, 11: 8, 3: -100}},
    {"frequency_penalty": 0.9, "presence_penalty": -1},
    {"stop_tokens": frozenset(range(2, VOCAB)), "min_tokens": 6, "top_k": 9, "logit_bias": {1: 2, 7: 50}},
    {"stop_tokens": frozenset(range(VOCAB)), "min_tokens": 6},
    {"allowed_tokens": frozenset({7, 4095, 4096, VOCAB - 2}), "temperature": 9, "logit_bias": {6: 100}},
    {"allowed_tokens": frozenset(range(2, VOCAB, 3)), "bad_words": ((5,),), "temperature": 0},
]


def some_logits(dtype, rows):
    logits = 2 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0))
    logits[:, PROMPT + OUTPUT] += 7
    return logits.to(getattr(torch, dtype))


def draw_on_both(card, logits, samplers):
    """On the card, each row's last token is still in flight."""
    table = RowTable(Batch(1, len(samplers), 1, 16), VOCAB, 1, 16)
    chunks = [Chunk(row, 8, 9, [], [], True, False) for row in range(len(samplers))]
    for row, sampler in enumerate(samplers):
        table.admit(Admission(row, PROMPT + OUTPUT, len(PROMPT), sampler))
    draws = table.draws(chunks)
    with np.errstate(over="ignore"):
        expected = [reference.draw(*row, draws) for row in zip(logits.float(), draws.settings, strict=True)]
    for row in range(len(samplers)):
        table[row].tokens[-1] = stand_in(row)
    draws, drawn = table.draws(chunks), card.upload(np.full(len(samplers), OUTPUT[-1]))
    settings, _ = sampling.upload_settings(card, draws)
    return sampling.draw(card, logits.to(card.device), settings, draws, drawn).tolist(), expected


def test_draws(card, dtype):
    samplers = [Sampler(seed=seed, **settings) for seed, settings in enumerate(SETTINGS)]
    got, expected = draw_on_both(card, some_logits(dtype, len(samplers)), samplers)
    assert got == expected


def test_top_k_keeps_exactly_k_when_the_likeliest_share_a_lane(card, dtype):
    logits = some_logits(dtype, 1).repeat(8, 1)
    logits[:, [1, 4097, 8193, 2]] = torch.tensor([33, 32, 31, 30], dtype=logits.dtype)
    got, expected = draw_on_both(card, logits, [Sampler(seed=s, temperature=99, top_k=3) for s in range(8)])
    assert got == expected and set(got) == {1, 4097, 8193}


def test_logits_that_are_not_finite(card, dtype):
    logits = some_logits(dtype, 3)
    logits[0, 0], logits[1, 5000], logits[2, -1] = math.nan, math.inf, -math.inf
    got, expected = draw_on_both(card, logits, [Sampler(), Sampler(temperature=0), Sampler(top_k=2)])
    assert got == expected == [NOT_FINITE] * 3
    rows, tokens = card.upload(np.arange(3)), card.upload(np.array(got))
    assert sampling.score(logits.to(card.device), rows, tokens, 0)[0].isnan().all()


@pytest.mark.parametrize("top", [0, 20])
def test_scores(card, dtype, top):
    logits, rows, tokens = some_logits(dtype, 3), [2, 0, 2], [0, 9, VOCAB - 1]
    got = sampling.score(logits.to(card.device), *(card.upload(np.array(x)) for x in (rows, tokens)), top)
    for row, token, logprobs, standings in zip(rows, tokens, *(x.tolist() for x in got), strict=True):
        expected = reference.score(logits[row].float(), token, top)
        assert logprobs == pytest.approx([expected.logprob, *expected.top_logprobs], abs=1e-4)
        assert standings[0] == expected.rank
        assert torch.equal(logits[row, standings[1:]], logits[row, expected.top_tokens])  # ties in any order
