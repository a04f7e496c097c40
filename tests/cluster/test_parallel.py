"""Split over devices, the models give the same values."""

import pytest
from checkpoints import random_prompts
from folders import SMOL
from oracle import mean_errors
from prose import PROSE

from yoke import LLM, SamplingParams
from yoke.errors import StartError


def split(name, tp, pp=1, **settings):
    return LLM(
        name,
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        distributed_executor_backend="mp",
        **settings,
    )


def test_a_real_model_on_prose():
    """Nine heads on three KV heads, over five ranks. GPT-2 runs on six in test_ray.py."""
    with split(SMOL, 5, max_num_batched_tokens=200) as llm:
        assert max(mean_errors(llm, SMOL, PROSE)) < 0.02


@pytest.mark.parametrize(
    ("shape", "tp", "pp", "settings"),
    [
        ("llama-256", 3, 1, {}),  # more ranks than heads, and than tiles of the MLP
        ("llama-80", 2, 1, {"tensor_split": "1,1000"}),  # the rank that samples holds nothing
        ("llama-80", 1, 3, {}),
        ("qwen2-16", 3, 1, {"tensor_split": "3,1,2"}),
    ],
)
def test_awkward_shapes_give_the_same_bits_when_the_cache_runs_out(checkpoint, shape, tp, pp, settings):
    prompts = random_prompts(70, 33)
    params = SamplingParams(n=4, seed=3, max_tokens=80, logprobs=1, presence_penalty=1, ignore_eos=True)
    sizes = {"max_num_batched_tokens": 131, "block_size": 16, "num_gpu_blocks_override": 28}
    with split(checkpoint(shape), tp, pp, **sizes, **settings) as llm:
        assert max(mean_errors(llm, checkpoint(shape), random_prompts(400, 1, 37, 2))) < 0.015
        crowded = llm.generate(prompts, params)
        assert llm._frontend.engine.snapshot().counters.preemptions
        alone = [llm.generate(prompt, SamplingParams(**vars(params) | {"n": 1}))[0] for prompt in prompts]
    assert [len(choice.token_ids) for output in crowded for choice in output.outputs] == [80] * 8
    assert [output.outputs[0] for output in crowded] == [output.outputs[0] for output in alone]


def test_the_reference_with_stages_and_ranks_that_hold_nothing(checkpoint):
    """Like every start, it ends with a step that has no requests."""
    folder = checkpoint("gpt2-48")
    with split(folder, 2, 2, dtype="float32", tensor_split="1000,1", max_num_batched_tokens=131) as llm:
        assert max(mean_errors(llm, folder, random_prompts(400, 1, 37, 2))) < 1e-5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pipeline_parallel_size": 3}, "only 2 layers"),
        ({"tensor_parallel_size": 2, "tensor_split": "1,2,3"}, "--tensor-split"),
        ({"tensor_parallel_size": 2, "tensor_split": "1,nan"}, "--tensor-split"),
        ({"tensor_parallel_size": 0}, "--tensor-parallel-size"),
        ({"nnodes": 2, "tensor_parallel_size": 2}, "YOKE_CLUSTER_TOKEN"),
        ({"nnodes": 2}, "needs a device"),
        ({"max_num_seqs": True}, "--max-num-seqs must be a 64-bit integer"),
        ({"max_num_seqs": 10**10}, "the limit is 65536"),
        ({"seed": 10**20}, "--seed must be a 64-bit integer"),
        ({"gpu_memory_utilization": "0.5"}, "must be a number"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(checkpoint, monkeypatch, settings, message):
    monkeypatch.delenv("YOKE_CLUSTER_TOKEN", raising=False)
    with pytest.raises(StartError, match=message):
        LLM(checkpoint("gpt2-48"), **settings)
