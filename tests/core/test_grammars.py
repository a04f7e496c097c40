"""Grammars over ranks and stages. One that breaks down, or takes its time, costs only its own request."""

import threading
from contextlib import closing

import llguidance
import pytest
from checkpoints import VOCAB
from engines import Driver, joined, numbered

from yoke.core.drafts import HOST_RIDGE
from yoke.sampling import Sampler

PLAIN = {"prompt": [1, 2], "max_tokens": 40, "sampler": Sampler(seed=1)}


@pytest.fixture(scope="module")
def driver(checkpoint):
    with closing(Driver(checkpoint("llama-80"), tensor_parallel_size=2, pipeline_parallel_size=2)) as driver:
        yield driver


def guided(grammar, **settings):
    return PLAIN | {"grammar": grammar, "sampler": Sampler(stop_tokens=frozenset([0]), **settings)}


def test_a_late_error_and_a_dead_end_fail_alone(driver):
    wide = " | ".join(f"<[{token}]> <[8]>" for token in range(10, 60))
    limits = llguidance.LLParserLimits(max_items_in_row=20)
    breaking = llguidance.LLMatcher(
        numbered(VOCAB), f"start: <[5]> <[6]> <[7]> ({wide})", limits=limits, log_level=0
    )
    fixed = llguidance.LLMatcher(numbered(VOCAB), "start: <[5]> <[6]> <[7]>")
    broken, stuck, whole, plain = driver.run(
        [guided(breaking), guided(fixed, bad_words=((6, 7),)), guided(fixed, min_tokens=9), PLAIN]
    )
    for updates, cause in ((broken, "grammar cannot go on"), (stuck, "No token can come next")):
        assert updates[0].tokens == [5] and updates[-1].invalid and cause in updates[-1].error
    assert joined(whole)[0] == [5, 6, 7, 0]
    assert joined(plain) == joined(driver.run([PLAIN])[0]) and not driver.counters.restarts


def test_drafts_follow_the_masks(driver):
    grammar = llguidance.LLMatcher(numbered(VOCAB), "start: (<[5]> <[6-7]> <[8]> <[9]> <[10]> <[11]>){12}")
    request = guided(grammar, seed=1, logprobs=1) | {"max_tokens": 90}
    crowd = [PLAIN | {"max_tokens": 200}] * (2 * HOST_RIDGE)
    [drafted], [plain, *_] = driver.run([request]), driver.run([request, *crowd])
    tokens, _ = joined(drafted)
    assert joined(drafted) == joined(plain) and len(drafted) < len(plain) <= 73
    assert tokens[::6] == [5] * 12 + [0] and set(tokens[1::6]) <= {6, 7}


def test_others_go_on_while_a_mask_is_being_computed(driver):
    fixed, release = llguidance.LLMatcher(numbered(VOCAB), "start: <[5]> <[6]> <[7]>"), threading.Event()

    class Held:
        def deep_copy(self):
            release.wait(120)
            return fixed.deep_copy()

    held = driver.start([guided(Held())])
    try:
        assert [len(joined(updates)[0]) for updates in driver.run([guided(fixed), PLAIN])] == [4, 40]
        assert held == [[]]
    finally:
        release.set()
    assert joined(driver.wait(held)[0])[0] == [5, 6, 7, 0]
