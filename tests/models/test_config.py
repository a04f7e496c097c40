"""config.json is read as transformers reads it."""

import json

import pytest
import transformers

from yoke.errors import StartError
from yoke.model_config import read_model_config

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 1024,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 100, "n_positions": 64, "n_embd": 64, "n_head": 2, "n_layer": 2}


def read(folder, raw):
    (folder / "config.json").write_text(json.dumps(raw))
    return read_model_config(folder)


@pytest.mark.parametrize(
    "raw",
    [
        LLAMA,
        GPT2,
        LLAMA | {"model_type": "qwen2"},
        LLAMA | {"rope_theta": 5e5, "rope_scaling": None, "num_key_value_heads": 4},
        LLAMA | {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
)
def test_old_and_sparse_files_mean_what_they_mean_to_transformers(tmp_path, raw):
    direct = read(tmp_path, raw)
    spelled_out = transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    assert read(tmp_path, spelled_out) == direct
    if direct.rope:
        assert direct.rope.rope_theta == raw.get("rope_theta", 10_000)


def test_a_bom_and_crlf_change_nothing(tmp_path):
    clean = read(tmp_path, LLAMA)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert read_model_config(tmp_path) == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "'bert' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "differ between layers"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"head_dim": 40}, "head size is 40"),
        ({"num_key_value_heads": 5}, "5 KV heads"),
        ({"num_hidden_layers": -1}, "layers"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(StartError, match=message):
        read(tmp_path, LLAMA | change)
