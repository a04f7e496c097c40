"""Whole quantized models agree with transformers on the weights that their codes stand for."""

import re

import pytest
import torch
from checkpoints import random_prompts
from folders import SMOL
from oracle import exact_logprobs, mean_errors
from prose import PROSE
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
from rigs import CPU, host_rig, scored

from yoke import LLM, SamplingParams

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


def scores_of(rig, prompts):
    outputs = rig.generate(scored(prompts), 6, depth=1)
    return [(tokens, [score.logprob for score in scores]) for tokens, scores in outputs]


@pytest.mark.parametrize("case", CASES)
def test_one_rank(folders):
    quantized, exact = folders
    prompts = [each["prompt_token_ids"] for each in random_prompts(100, 90, 80, 2)]
    for card, tolerance in [(None, 1e-5), (CPU, 0.02)]:
        rig = host_rig(quantized, card)
        pairs = zip(prompts, scores_of(rig, prompts), strict=True)
        errors = [
            torch.tensor(got) - exact_logprobs(exact, prompt + tokens) for prompt, (tokens, got) in pairs
        ]
        assert torch.cat(errors).abs().mean() < tolerance
        assert rig.unread == []


@pytest.mark.parametrize("case", ["gptq-experts", "mixed"])
def test_three_ranks(folders):
    quantized, exact = folders
    with LLM(quantized, tensor_parallel_size=3, distributed_executor_backend="mp") as llm:
        assert max(mean_errors(llm, exact, random_prompts(150, 2, 37))) < 0.02


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_batching_changes_no_bit(checkpoint, kind):
    prompts = [each["prompt_token_ids"] for each in random_prompts(150, 1, 37, 5)]
    rig = host_rig(checkpoint("qwen3-moe"), CPU, quantization=kind, enable_prefix_caching=False)
    for prompt, (tokens, together) in zip(prompts, scores_of(rig, prompts), strict=True):
        [(_, alone)] = scores_of(rig, [prompt + tokens])
        assert alone[: len(together)] == together


@pytest.mark.parametrize("name", [SMOL, "gpt2"])
def test_int8_keeps_the_perplexity_of_prose(name):
    with LLM(name, quantization="int8") as llm:
        outputs = llm.generate(PROSE, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    gaps = []
    for output in outputs:
        tokens = output.prompt_token_ids
        got = [
            entry[token].logprob for token, entry in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
        ]
        gaps.append(exact_logprobs(name, tokens) - torch.tensor(got))
    assert torch.cat(gaps).mean().exp() == pytest.approx(1, abs=0.02)
