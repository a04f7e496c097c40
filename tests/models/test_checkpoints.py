"""Checkpoints in the forms that people have them, and damaged ones."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from checkpoints import SHAPES, random_prompts, save
from ranks import Ranks

from yoke import LLM, SamplingParams
from yoke.errors import EngineError, StartError


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A copy of a checkpoint whose embeddings are tied."""
    return shutil.copytree(checkpoint("qwen2-16"), tmp_path / "model")


def rewrite(folder, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def agrees(folder, oracle=None):
    return Ranks(folder).mean_error(oracle or folder, [40]) < 0.015


def test_shards_are_read_by_their_index(tmp_path):
    save(tmp_path, SHAPES["llama-80"](), torch.float16, max_shard_size="500KB")
    (tmp_path / "consolidated.safetensors").write_bytes(b"the same weights under other names")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert agrees(tmp_path)


def test_a_bin_file_loads(folder, checkpoint):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert agrees(folder, checkpoint("qwen2-16"))


def test_a_bin_file_runs_no_code(folder):
    class Payload:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    torch.save({"model.norm.weight": Payload()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartError, match=r"pytorch_model\.bin"):
        Ranks(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("content", [[torch.ones(1)], {"state": {}}, {"x": torch.ones(1, device="meta")}])
def test_a_bin_file_of_other_things_is_named(folder, content):
    torch.save(content, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartError, match=r"pytorch_model\.bin must hold only dense tensors"):
        Ranks(folder)


def test_a_tied_matrix_may_be_stored_as_the_head(folder, checkpoint):
    rewrite(
        folder, lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")})
    )
    assert agrees(folder, checkpoint("qwen2-16"))


def test_a_stored_head_outranks_a_tied_config(folder):
    rewrite(
        folder,
        lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}),
    )
    assert agrees(folder)


@pytest.mark.parametrize(
    ("start", "change", "message"),
    [
        (
            Ranks,
            lambda tensors: tensors.pop("model.layers.1.self_attn.k_proj.bias"),
            "lacks .*1.self_attn.k_proj.bias",
        ),
        (
            LLM,
            lambda tensors: tensors.update({"model.q_norm.weight": torch.ones(3)}),
            "not use: model.q_norm.weight",
        ),
        (
            LLM,
            lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}),
            r"model.norm.weight .*\[3\].*\[112\]",
        ),
    ],
    ids=["missing", "unexpected", "misshapen"],
)
def test_a_wrong_tensor_stops_the_load_by_name(folder, start, change, message):
    rewrite(folder, change)
    with pytest.raises(StartError, match=message):
        start(folder)


def test_a_truncated_file_is_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartError, match=r"model\.safetensors.*damaged"):
        LLM(folder)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_nan_fails_one_request_and_leaves_nothing_in_its_blocks(checkpoint, tmp_path, dtype):
    folder = shutil.copytree(checkpoint("llama-256"), tmp_path / "model")
    rewrite(folder, lambda tensors: tensors["model.embed_tokens.weight"][0].fill_(torch.nan))
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=0, logit_bias={0: -100})
    with LLM(folder, dtype=dtype, num_gpu_blocks_override=1) as llm:
        before = llm.generate(random_prompts(8), params)[0].outputs
        with pytest.raises(EngineError, match="NaN"):
            llm.generate({"prompt_token_ids": [0] * 60}, params)
        assert llm.generate(random_prompts(8), params)[0].outputs == before


def test_a_context_that_does_not_fit_is_reduced(folder, caplog):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**40}))
    with LLM(folder, kv_cache_memory_bytes=2**20) as llm:
        (output,) = llm.generate(random_prompts(8190), SamplingParams(max_tokens=9, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 2
    assert "to 8192 tokens" in caplog.text
