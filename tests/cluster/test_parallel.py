"""Split over devices, the models give the same values."""

import queue

import pytest
from checkpoints import random_prompts
from folders import SMOL
from oracle import mean_errors
from prose import PROSE

from yoke import LLM, SamplingParams
from yoke.cluster.group import Group
from yoke.errors import StartError
from yoke.protocol import Step


def split(name, tp, pp=1, **settings):
    return LLM(
        name,
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        distributed_executor_backend="mp",
        **settings,
    )


@pytest.mark.parametrize(
    ("name", "tp", "pp", "tolerance"),
    [
        (SMOL, 2, 1, 0.02),
        (SMOL, 4, 1, 0.02),
        (SMOL, 5, 1, 0.02),
        (SMOL, 2, 2, 0.02),
        ("gpt2", 6, 1, 0.11),
        ("gpt2", 7, 1, 0.11),
    ],
)
def test_real_models_on_prose(name, tp, pp, tolerance):
    with split(name, tp, pp, max_num_batched_tokens=200) as llm:
        assert max(mean_errors(llm, name, PROSE)) < tolerance


@pytest.mark.parametrize(
    ("shape", "tp", "pp", "settings"),
    [
        ("llama-256", 3, 1, {}),  # more ranks than heads, and than tiles of the MLP
        ("llama-80", 2, 1, {"tensor_split": "1,1000"}),  # the rank that samples holds nothing
        ("llama-80", 1, 3, {}),
        ("qwen2-16", 3, 1, {"tensor_split": "3,1,2"}),
        ("gpt2-48", 2, 2, {"dtype": "float32"}),
        ("llama-256", 3, 1, {"dtype": "float32"}),
    ],
)
def test_awkward_shapes(checkpoint, shape, tp, pp, settings):
    with split(checkpoint(shape), tp, pp, max_num_batched_tokens=131, **settings) as llm:
        errors = mean_errors(llm, checkpoint(shape), random_prompts(400, 1, 37, 2))
    assert max(errors) < (1e-5 if "dtype" in settings else 0.015)


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (3, 1), (1, 2)])
def test_choices_finish_with_the_same_bits_when_the_cache_runs_out(checkpoint, tp, pp):
    prompts = random_prompts(70, 33)
    params = SamplingParams(n=4, seed=3, max_tokens=50, logprobs=1, presence_penalty=1, ignore_eos=True)
    with split(checkpoint("llama-80"), tp, pp, block_size=16, num_gpu_blocks_override=12) as llm:
        crowded = llm.generate(prompts, params)
        assert llm._frontend.engine.snapshot().counters.preemptions
        alone = [llm.generate(prompt, SamplingParams(**vars(params) | {"n": 1}))[0] for prompt in prompts]
    assert [len(choice.token_ids) for output in crowded for choice in output.outputs] == [50] * 8
    assert [output.outputs[0] for output in crowded] == [output.outputs[0] for output in alone]


def test_a_step_with_no_requests_is_answered(checkpoint):
    with split(checkpoint("gpt2-48"), 2, 2) as llm:
        engine, results = llm._frontend.engine, queue.Queue()
        group: Group = engine._steps._supervisor._group
        hear, group._hear = group._hear, results.put
        engine._loop.call_soon_threadsafe(group.submit, Step(group.epoch, 0))
        assert results.get(timeout=30).tokens == {}
        group._hear = hear
        assert max(mean_errors(llm, checkpoint("gpt2-48"), random_prompts(20))) < 0.015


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
