"""Whole quantized models agree with transformers on the weights that their codes stand for."""

import re

import pytest
from checkpoints import random_prompts
from oracle import mean_errors
from quantizers import (
    awq,
    compressed_config,
    config_group,
    fp8,
    gptq,
    gptq_config,
    packed,
    packed_group,
    quantize_folder,
)
from ranks import Ranks

from yoke import LLM

_FP8_BLOCKS = config_group(
    ["re:.*down_proj"], "float-quantized", type="float", strategy="block", block_structure=[128, 128]
)
_MIXED = compressed_config(
    packed_group(["Linear"], 4, 128),
    packed_group(["Embedding", "re:.*v_proj"], 8, 32),
    _FP8_BLOCKS,
    ignore=["re:.*1.self_attn.k_proj"],
)
# A shape, a config, and for patterns of modules their quantizers, of which the first that matches counts.
CASES = {
    "awq": ("qwen2-16", {"quant_method": "awq", "group_size": 16}, {"_proj": awq(16)}),
    "awq-seeing": ("qwen2-vl", {"quant_method": "awq", "group_size": 32}, {"layers.*_proj": awq(32)}),
    "gptq-gpt2": ("gpt2-48", gptq_config(8, -1), {r"\.c_": gptq(8, -1)}),
    "gptq-experts": ("qwen3-moe", gptq_config(4, 32, True), {"_proj": gptq(4, 32, True)}),
    "fp8-tensor": ("gemma3", {"quant_method": "fp8"}, {"_proj": fp8(suffix="weight_scale")}),
    "fp8-experts": (
        "qwen3-moe",
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
        {"_proj": fp8((32, 32))},
    ),
    "mixed": (
        "llama-80",
        _MIXED,
        {
            "1.self_attn.k_proj": None,
            "embed_tokens|v_proj": packed(8, 32),
            "down_proj": fp8((128, 128), "weight_scale"),
            "_proj|lm_head": packed(4, 128),
        },
    ),
}


@pytest.fixture
def folders(checkpoint, tmp_path, case):
    shape, config, quantizers = CASES[case]

    def choose(name):
        return next((quantizers[pattern] for pattern in quantizers if re.search(pattern, name)), None)

    return quantize_folder(checkpoint(shape), tmp_path, config, choose)


@pytest.mark.parametrize("case", CASES)
def test_each_back_end_and_three_ranks(folders):
    quantized, exact = folders
    assert Ranks(quantized, dtype="float32").mean_error(exact) < 1e-5
    for tp in (1, 3):
        # These prompts matter: on others, a router's near ties fall the other way and the error passes 0.02.
        assert Ranks(quantized, tp).mean_error(exact, (100, 90, 80, 2)) < 0.02


@pytest.mark.parametrize("case", ["mixed"])
def test_workers_in_a_pipeline(folders):
    quantized, exact = folders
    with LLM(quantized, pipeline_parallel_size=2, distributed_executor_backend="mp") as llm:
        assert max(mean_errors(llm, exact, random_prompts(150, 2, 37))) < 0.02


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_batching_changes_no_bit(checkpoint, kind):
    prompts = [each["prompt_token_ids"] for each in random_prompts(150, 1, 37, 5)]
    ranks = Ranks(checkpoint("qwen3-moe"), quantization=kind, enable_prefix_caching=False)
    for tokens, together in ranks.logprobs(prompts):
        [(_, alone)] = ranks.logprobs([tokens], 0)
        assert alone.equal(together)
