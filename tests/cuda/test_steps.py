"""Whole models through the back end, with and without graphs and overlap."""

from dataclasses import replace

import pytest
from rigs import GPT2, LLAMA, TOLERANCE, Rig, dummy_config, prompts, scored, worst_error

from yoke.backends.cuda.backend import buckets
from yoke.sampling import Sampler

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(
    ("shape", "eager"), [(LLAMA, False), (GPT2, False), (GPT2, True)], ids=["llama", "gpt2", "eager"]
)
def test_values(card, dtype, tmp_path, shape, eager):
    """Three requests decode in the bucket for four, after a prompt that is cut into chunks."""
    config = dummy_config(tmp_path, shape, dtype=dtype, max_num_batched_tokens=8, enforce_eager=eager)
    rig, requests = Rig(config, tmp_path, card), scored(prompts(2, 1, 9))
    before = rig.backend.progress
    assert worst_error(config, tmp_path, requests, rig.generate(requests, 3)) < TOLERANCE[dtype]
    assert rig.backend.progress != before and rig.room.free_bytes > 0


def test_graphs_and_overlap_change_no_token(card, dtype, tmp_path):
    """The bias makes a row repeat a token, unless its penalty sees the one that is still in flight."""
    config = dummy_config(tmp_path, GPT2, dtype=dtype, max_num_seqs=2)
    biases = {token: 100 - 20 * token for token in range(4)}
    samplers = [Sampler(temperature=0, logit_bias=biases, presence_penalty=200), Sampler(seed=1, logprobs=1)]
    requests = list(zip(prompts(2, 1), samplers, strict=True))
    rig = Rig(config, tmp_path, card)
    overlapped = rig.generate(requests, 3)
    assert overlapped[0][0] == [0, 1, 2]
    assert rig.generate(requests, 3, depth=1) == overlapped
    assert Rig(replace(config, enforce_eager=True), tmp_path, card).generate(requests, 3) == overlapped


def test_buckets_end_at_the_limit():
    assert [buckets(limit) for limit in (1, 3, 27)] == [[1], [1, 2, 3], [1, 2, 4, 8, 16, 24, 27]]
