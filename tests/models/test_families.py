"""Each family agrees with transformers, on each back end and split over ranks."""

import json
import shutil

import pytest
from checkpoints import CONFIGS, FAMILIES, SEEING, SHAPES, random_prompts, save
from oracle import mean_errors
from ranks import Ranks

from yoke import LLM

FLOAT32 = {"dtype": "float32"}


@pytest.mark.parametrize("shape", CONFIGS)
def test_awkward_shapes(checkpoint, shape):
    """The prompts outrun every window, and come in chunks."""
    folder, lengths = checkpoint(shape), (600 if shape in SHAPES else 300, 2, 37)
    assert Ranks(folder, **FLOAT32).mean_error(folder, lengths) < 1e-5
    for tp in (1, 3):
        assert Ranks(folder, tp).mean_error(folder, lengths) < (0.015 if shape in SHAPES else 0.02)


def test_workers_in_a_pipeline(checkpoint):
    split = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "distributed_executor_backend": "mp"}
    with LLM(checkpoint("qwen3-moe"), max_num_batched_tokens=131, **FLOAT32 | split) as llm:
        assert max(mean_errors(llm, checkpoint("qwen3-moe"), random_prompts(300, 2, 37))) < 1e-5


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
    assert Ranks(tmp_path, **FLOAT32).mean_error(checkpoint(shape), [40]) < 1e-5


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
    assert Ranks(checkpoint("qwen3-moe"), hf_overrides=changes, **FLOAT32).mean_error(folder, [40]) < 1e-5


def test_the_language_model_runs_without_its_encoder(checkpoint):
    ranks = Ranks(checkpoint("qwen2-vl"), language_model_only=True, **FLOAT32)
    assert ranks.model.vision is None
    assert ranks.mean_error(checkpoint("qwen2-vl"), [40]) < 1e-5


@pytest.mark.parametrize("shape", FAMILIES | SEEING)
def test_dummy_weights_need_only_the_config(tmp_path, shape):
    CONFIGS[shape]().save_pretrained(tmp_path)
    [(tokens, logprobs)] = Ranks(tmp_path, load_format="dummy", **FLOAT32).logprobs([[5, 6, 7]], 2)
    assert len(tokens) == 5
    assert all(-50 < logprob < 0 for logprob in logprobs)
