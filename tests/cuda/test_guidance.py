"""Masks, bad words and drafts, on a worker that launches a step before it knows the last one's tokens."""

from contextlib import closing

import llguidance
import pytest
from engines import Driver, joined, numbered
from rigs import GPT2, SMALL, TOLERANCE, VOCAB, dummy_config, worst_error

from yoke.sampling import Sampler

pytestmark = pytest.mark.triton


def test_a_grammar_and_bad_words_hold_through_drafts(tmp_path, dtype):
    config = dummy_config(tmp_path, GPT2, dtype=dtype)
    grammar = llguidance.LLMatcher(numbered(VOCAB), "start: <[5]> <[6]> <[7]> <[8]> <[5]> <[9]>")
    common = {"seed": 1, "logprobs": 1, "prompt_logprobs": 1}
    guided = Sampler(stop_tokens=frozenset([0]), **common)
    alternating = Sampler(allowed_tokens=frozenset([3, 4]), bad_words=((3, 3), (4, 4)), **common)
    requests = [
        {"prompt": [5, 6, 7, 8] * 5, "max_tokens": 9, "sampler": guided, "grammar": grammar},
        {"prompt": [1], "max_tokens": 6, "sampler": alternating},
    ]
    with closing(Driver(tmp_path, load_format="dummy", device="cuda", dtype=dtype, **SMALL)) as driver:
        outputs = [joined(updates) for updates in driver.run(requests)]
        assert 0 < driver.counters.accepted_tokens < driver.counters.draft_tokens
    assert outputs[0][0] == [5, 6, 7, 8, 5, 9, 0] and outputs[1][0] in ([3, 4] * 3, [4, 3] * 3)
    assert (
        worst_error(config, tmp_path, [(each["prompt"], None) for each in requests], outputs)
        < TOLERANCE[dtype]
    )
