"""Each family agrees with transformers: on one rank in this process, and split over workers."""

import json
import shutil

import pytest
import torch
from checkpoints import CONFIGS, FAMILIES, SEEING, random_prompts, save
from oracle import exact_logprobs, mean_errors
from rigs import CPU, host_rig, scored

from yoke import LLM


def mean_error(rig, folder):
    """Of prompts that outrun every window, in chunks, and of the tokens that follow them."""
    assert rig.unread == []
    prompts = [prompt["prompt_token_ids"] for prompt in random_prompts(200, 2, 37)]
    errors = []
    for prompt, (tokens, scores) in zip(prompts, rig.generate(scored(prompts), 8, depth=1), strict=True):
        got = torch.tensor([score.logprob for score in scores])
        errors.append(got - exact_logprobs(folder, prompt + tokens))
    return torch.cat(errors).abs().mean().item()


@pytest.mark.parametrize(("card", "tolerance"), [(None, 1e-5), (CPU, 0.02)], ids=["reference", "cpu"])
@pytest.mark.parametrize("shape", FAMILIES | SEEING)
def test_one_rank(checkpoint, shape, card, tolerance):
    assert mean_error(host_rig(checkpoint(shape), card), checkpoint(shape)) < tolerance


@pytest.mark.parametrize(
    ("shape", "tp", "pp", "dtype", "tolerance"),
    [
        ("qwen3", 3, 1, "auto", 0.02),
        ("qwen3-moe", 3, 1, "auto", 0.02),
        ("gemma3-nested", 3, 1, "auto", 0.02),
        ("qwen3-moe", 2, 2, "float32", 1e-5),
    ],
)
def test_several_ranks(checkpoint, shape, tp, pp, dtype, tolerance):
    split = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "distributed_executor_backend": "mp"}
    with LLM(checkpoint(shape), dtype=dtype, max_num_batched_tokens=131, **split) as llm:
        assert max(mean_errors(llm, checkpoint(shape), random_prompts(300, 2, 37))) < tolerance


@pytest.mark.parametrize(
    ("shape", "tensor"),
    [
        ("qwen3-moe", "model.layers.0.mlp.experts.gate_up_proj"),
        ("gemma3-nested", "model.language_model.norm.weight"),
        ("qwen2.5-vl", "model.visual.merger.ln_q.weight"),
    ],
)
def test_the_newer_names_of_tensors(checkpoint, tmp_path, shape, tensor):
    save(tmp_path, CONFIGS[shape](), save_original_format=False)
    old, new = ((folder / "model.safetensors").read_bytes() for folder in (checkpoint(shape), tmp_path))
    assert f'"{tensor}"'.encode() in new
    assert f'"{tensor}"'.encode() not in old
    assert mean_error(host_rig(tmp_path), checkpoint(shape)) < 1e-5


def test_overrides_reach_the_equations(checkpoint, tmp_path):
    changes = {
        "norm_topk_prob": False,
        "num_experts_per_tok": 2,
        "use_sliding_window": True,
        "sliding_window": 9,
    }
    folder = shutil.copytree(checkpoint("qwen3-moe"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    assert mean_error(host_rig(checkpoint("qwen3-moe"), hf_overrides=changes), folder) < 1e-5


def test_the_language_model_runs_without_its_encoder(checkpoint):
    rig = host_rig(checkpoint("qwen2-vl"), language_model_only=True)
    assert not rig.decoder.sees
    assert mean_error(rig, checkpoint("qwen2-vl")) < 1e-5


@pytest.mark.parametrize("shape", FAMILIES | SEEING)
def test_dummy_weights_need_only_the_config(tmp_path, shape):
    CONFIGS[shape]().save_pretrained(tmp_path)
    [(tokens, scores)] = host_rig(tmp_path, load_format="dummy").generate(scored([[5, 6, 7]]), 2, depth=1)
    assert len(tokens) == 2
    assert all(-50 < score.logprob < 0 for score in scores)
