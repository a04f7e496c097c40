"""config.json is read as transformers reads it."""

import json

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.layers.rope import rotation_table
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
QWEN2, QWEN3, MOE, MISTRAL = (
    LLAMA | {"model_type": kind} for kind in ("qwen2", "qwen3", "qwen3_moe", "mistral")
)
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
# These two are laid out as the published files are.
GEMMA = {
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "num_hidden_layers": 13,
        "rope_scaling": LINEAR,
        "sliding_window": 1024,
    },
}
VL = LLAMA | {
    "model_type": "qwen2_vl",
    "num_attention_heads": 8,
    "tie_word_embeddings": True,
    "sliding_window": 32768,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"in_chans": 3, "hidden_size": 1024},
}
VL_2_5 = VL | {"model_type": "qwen2_5_vl", "vision_config": {"hidden_size": 1280, "out_hidden_size": 1024}}


def read(folder, raw, **settings):
    (folder / "config.json").write_text(json.dumps(raw))
    return read_model_config(folder, EngineConfig(**settings))


def spelled_out(folder, raw):
    """As today's transformers would save it, with every default."""
    (folder / "config.json").write_text(json.dumps(raw))
    return transformers.AutoConfig.from_pretrained(folder).to_dict()


@pytest.mark.parametrize(
    "raw",
    [
        *(LLAMA, GPT2, QWEN2, QWEN3, MOE, MISTRAL, GEMMA, VL, VL_2_5),
        LLAMA | {"rope_theta": 5e5, "rope_scaling": None, "num_key_value_heads": 4},
        LLAMA | {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        QWEN2 | {"use_sliding_window": True, "max_window_layers": 1},
        QWEN3 | {"use_sliding_window": False, "sliding_window": 9, "max_window_layers": 0},
        QWEN3 | {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 2}},
        MOE | {"num_experts": 9, "num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        MISTRAL | {"sliding_window": None, "head_dim": None},
        MISTRAL | {"layer_types": ["full_attention", "sliding_attention"]},
        {
            "model_type": "gemma3_text",
            "sliding_window_pattern": 3,
            "rope_theta": 5e5,
            "rope_local_base_freq": 50,
        },
        VL | {"rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": [8, 28, 28]}},
    ],
)
def test_old_and_sparse_files_mean_what_they_mean_to_transformers(tmp_path, raw):
    direct = read(tmp_path, raw)
    assert read(tmp_path, spelled_out(tmp_path, raw)) == direct
    if "rope_theta" in raw:
        assert direct.rope.rope_theta == raw["rope_theta"]


@pytest.mark.parametrize(
    ("raw", "window", "layers"),
    [
        (MISTRAL, 4096, [0, 1]),
        (MISTRAL | {"sliding_window": None}, None, []),
        (MOE | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, 9, [0, 1]),
        (GEMMA, 1024, [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 12]),
    ],
)
def test_windows(tmp_path, raw, window, layers):
    config = read(tmp_path, raw)
    assert (config.window, list(config.windowed_layers)) == (window, layers)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"truncate": False, "beta_fast": 8, "beta_slow": 2},
        {"attention_factor": 0.9, "original_max_position_embeddings": 16},
        {"mscale": 0.7, "mscale_all_dim": 1.3},
        {"mscale": 0.7, "factor": 40},
        {"factor": None, "original_max_position_embeddings": 4096},
    ],
)
def test_yarn_turns_as_in_transformers(tmp_path, options):
    rope = read(tmp_path, QWEN3 | {"rope_scaling": YARN | options}).rope
    frequencies, scale = ROPE_INIT_FUNCTIONS["yarn"](transformers.AutoConfig.from_pretrained(tmp_path))
    angles = torch.arange(500)[:, None] * frequencies
    expected = scale * torch.cat([angles.cos(), angles.sin()], dim=1)
    torch.testing.assert_close(rotation_table(rope, 128, 500), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("raw", "positions"),
    [
        (QWEN3 | {"max_position_embeddings": 40960, "rope_scaling": YARN}, 131072),
        (QWEN3 | {"max_position_embeddings": 131072, "rope_scaling": YARN}, 131072),
        (LLAMA | {"rope_scaling": LINEAR}, 8 * 2048),
        (LLAMA | {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, 2048),
        (GEMMA, 131072),
        (QWEN2 | {"max_position_embeddings": 10**6, "dual_chunk_attention_config": {"chunk_size": 900}}, 900),
        (LLAMA | {"max_position_embeddings": 2**40}, 2**24),
    ],
)
def test_scaling_sets_the_context(tmp_path, raw, positions):
    assert read(tmp_path, raw).max_positions == positions


@pytest.mark.parametrize(
    ("raw", "harmless"),
    [
        (LLAMA, {"sliding_window": 100, "layer_types": ["sliding_attention"] * 2}),
        (LLAMA | {"rope_scaling": YARN}, {"rope_scaling": YARN | {"finetuned": True}}),
        (QWEN2 | {"num_attention_heads": 8}, {"num_key_value_heads": 8, "sliding_window": "unused"}),
        (GEMMA, {"text_config": GEMMA["text_config"] | {"hidden_act": "gelu"}}),
    ],
)
def test_options_that_transformers_ignores_too(tmp_path, raw, harmless):
    assert read(tmp_path, raw | harmless) == read(tmp_path, raw)


def test_a_longer_context_can_be_allowed_only_with_rope(tmp_path):
    settings = {"allow_long_max_model_len": True, "max_model_len": 5000}
    assert [read(tmp_path, raw, **settings).max_positions for raw in (LLAMA, GPT2)] == [5000, 64]


_SCALED = QWEN3 | {"rope_theta": 1e6, "rope_scaling": YARN}
_WINDOWED = QWEN2 | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_SEEING_FAR = VL | {"rope_scaling": YARN | {"mrope_section": [16, 24, 24]}}


def gemma_with(**changes):
    return GEMMA | {"text_config": GEMMA["text_config"] | changes}


@pytest.mark.parametrize(
    ("raw", "overrides", "meant"),
    [
        (QWEN3 | {"rope_theta": 1e6}, {"rope_scaling": YARN}, _SCALED),
        (QWEN3 | {"rope_theta": 1e6, "rope_scaling": LINEAR}, {"rope_parameters": YARN}, _SCALED),
        (_SCALED, {"rope_theta": 77}, _SCALED | {"rope_theta": 77}),
        (_SCALED, {"rope_scaling": None}, QWEN3 | {"rope_theta": 1e6}),
        (_SCALED, {"rope_parameters": {"factor": 2}}, _SCALED | {"rope_scaling": YARN | {"factor": 2}}),
        (_WINDOWED, {"use_sliding_window": False}, QWEN2),
        (_WINDOWED, {"num_hidden_layers": 1}, QWEN2 | {"num_hidden_layers": 1}),
        (MOE | {"num_experts": 9}, {"num_experts": 11}, MOE | {"num_experts": 11}),
        (VL, {"rope_scaling": YARN}, _SEEING_FAR),
        (VL, {"text_config": {"rope_parameters": YARN}}, _SEEING_FAR),
        (VL, {"tie_word_embeddings": False}, VL | {"tie_word_embeddings": False}),
        (VL, {"vision_config": {"depth": 2}}, VL | {"vision_config": {"depth": 2, "hidden_size": 1024}}),
        (
            GEMMA,
            {"text_config": {"rope_scaling": {"factor": 2}}},
            gemma_with(rope_scaling=LINEAR | {"factor": 2}),
        ),
        (
            GEMMA,
            {"rope_parameters": {"sliding_attention": {"rope_theta": 5}}},
            gemma_with(rope_local_base_freq=5),
        ),
        (GEMMA, {"sliding_window_pattern": 2}, gemma_with(sliding_window_pattern=2)),
    ],
)
def test_an_override_outranks_either_layout(tmp_path, raw, overrides, meant):
    expected = read(tmp_path, meant)
    assert read(tmp_path, raw) != expected
    for file in (raw, spelled_out(tmp_path, raw)):
        assert read(tmp_path, file, hf_overrides=overrides) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("preprocessor_config.json", {"min_pixels": 800, "max_pixels": 9000, "size": {"longest_edge": 5}}),
        (
            "preprocessor_config.json",
            {"size": {"shortest_edge": 800, "longest_edge": 9000}, "max_pixels": None},
        ),
        (
            "processor_config.json",
            {"image_processor": {"size": {"shortest_edge": 800, "longest_edge": 9000}}},
        ),
    ],
)
def test_the_limits_of_an_image_come_from_the_processor(tmp_path, name, content):
    (tmp_path / name).write_text(json.dumps(content))
    vision = read(tmp_path, VL).vision
    assert (vision.min_pixels, vision.max_pixels) == (800, 9000)


def test_a_file_that_is_nested_too_deeply_is_named(tmp_path):
    (tmp_path / "config.json").write_text("[" * 10**6)
    with pytest.raises(StartError, match=r"config\.json is not valid JSON"):
        read_model_config(tmp_path, EngineConfig())


def test_a_bom_and_crlf_change_nothing(tmp_path):
    clean = read(tmp_path, LLAMA)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert read_model_config(tmp_path, EngineConfig()) == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "'bert' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "linear"}}, "lacks 'factor'"),
        ({"rope_scaling": "yarn"}, "rope_scaling = 'yarn'"),
        ({"rope_scaling": YARN | {"factor": float("inf")}}, "factor = inf"),
        ({"rope_theta": 1}, "rope_theta = 1"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"use_sliding_window": True, "sliding_window": 100}, "use_sliding_window"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"head_dim": 512}, "head size is 512"),
        ({"num_key_value_heads": 5}, "5 KV heads"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers = 1000000000000 .* <= 1024"),
        ({"num_attention_heads": 0}, "num_attention_heads = 0"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps = nan"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
        (QWEN3 | {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        (QWEN3 | {"layer_types": ["full_attention"]}, "1 entries for 2 layers"),
        (QWEN3 | {"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        (MOE | {"num_experts": 7}, "num_experts_per_tok is 8"),
        (gemma_with(final_logit_softcapping=30.0), "final_logit_softcapping"),
        (gemma_with(attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (gemma_with(use_bidirectional_attention=True), "use_bidirectional_attention"),
        (VL | {"rope_scaling": {"mrope_interleaved": True}}, "mrope_interleaved"),
        (VL | {"num_attention_heads": 16}, "mrope_section"),
        (VL | {"vision_config": {"hidden_size": 1024, "hidden_act": "relu"}}, "relu"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(StartError, match=message):
        read(tmp_path, LLAMA | change)
