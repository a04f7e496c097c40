"""quantization_config in its variants, and --quantization."""

import json

import pytest
from quantizers import compressed_config, config_group, packed_group

from yoke.errors import StartError
from yoke.quantization import Scheme, patterns, read_quantization

AWQ, GPTQ, FP8 = ({"quant_method": method} for method in ("awq", "gptq", "fp8"))
W4 = packed_group(["Linear"], 4, 128)
BLOCK = "model.layers.1"


@pytest.fixture
def read(tmp_path):
    return lambda config, wanted=None, **more: read_quantization(
        {"quantization_config": config}, tmp_path, wanted, **more
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method = bitsandbytes is not supported"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "gguf"}, "gguf"),
        ({"bits": 4}, "lacks 'quant_method'"),
        ("awq", "quantization_config"),
        (AWQ | {"version": "GEMV"}, "version = gemv"),
        (AWQ | {"bits": 3}, "bits = 3"),
        (AWQ | {"group_size": 0}, "group"),
        (AWQ | {"group_size": "128"}, "group"),
        (GPTQ | {"bits": 2}, "bits = 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = marlin"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype = int16"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 3}}}, "bits = 3"),
        (GPTQ | {"dynamic": {"-:(": {}}}, r"pattern '\(' .* missing \)"),
        (GPTQ | {"dynamic": {"-:(x{9999}){9999}": {}}}, "repeats too often"),
        (FP8 | {"fmt": "e5m2"}, "fmt = e5m2"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (compressed_config(config_group(["Linear"], "nvfp4-pack-quantized", num_bits=4)), "nvfp4"),
        (compressed_config(config_group(["Linear"], "dense", num_bits=8)), "format = dense"),
        (compressed_config(packed_group(["Linear"], 3, 128)), "num_bits = 3"),
        (compressed_config(W4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed_config(W4, transform_config={"config_groups": {"R1": {}}}), "transform_config"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(read, config, message):
    with pytest.raises(StartError, match=message) as caught:
        read(config)
    assert caught.value.cause == "model-unsupported"


def test_a_pattern_that_would_never_finish_is_refused(read, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.05)
    with pytest.raises(StartError, match="takes too long"):
        read(compressed_config(W4, ignore=[r"re:((.*)*)*\2\1\d\d"])).expected(f"{BLOCK}.self_attn.q_proj" * 2)


def test_the_file_of_an_export_to_onnx_is_not_gptqs(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"per_channel": True, "reduce_range": True}))
    assert read_quantization({}, tmp_path, None) is None


def test_the_flag_must_agree_with_the_checkpoint(read):
    for config, wanted in [(AWQ, "AWQ_Marlin"), (GPTQ, "gptq_marlin"), (GPTQ, "moe_wna16"), (FP8, "fp8")]:
        assert read(config, wanted) == read(config)
    for config, wanted in [(AWQ, "gptq"), (FP8, "int8"), (None, "awq"), (None, "bitsandbytes")]:
        with pytest.raises(StartError, match=f"--quantization is {wanted}, but the checkpoint is"):
            read(config, wanted)
    assert read(None, "awq", dummy=True).linear == Scheme("awq", "int4", 128, symmetric=False)


@pytest.mark.parametrize(
    ("name", "content", "scheme"),
    [
        ("quantize_config.json", {"bits": 8, "group_size": -1}, Scheme("gptq", "int8")),
        (
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 64, "version": "GEMM"},
            Scheme("awq", "int4", 64, 1, False),
        ),
    ],
)
def test_options_in_a_file_of_their_own(tmp_path, name, content, scheme):
    (tmp_path / name).write_text(json.dumps(content), encoding="utf-8-sig")
    assert read_quantization({}, tmp_path, None).linear == scheme


@pytest.mark.parametrize(
    "config",
    [
        AWQ | {"modules_to_not_convert": ["down"]},
        GPTQ | {"dynamic": {r"-:.*\.down_proj": {}}},
        GPTQ | {"modules_in_block_to_quantize": [["mlp.gate_proj"]]},
        FP8 | {"ignored_layers": [f"{BLOCK}.mlp.down_proj", f"{BLOCK}.mlp.gate"]},
        FP8 | {"modules_to_not_convert": ["down_proj"], "weight_block_size": None},
        compressed_config(W4, ignore=["lm_head", "re:.*down", f"{BLOCK}.mlp.gate"]),
    ],
)
def test_modules_that_are_left_out(read, config):
    quantization = read(config)
    assert quantization.expected(f"{BLOCK}.mlp.gate_proj")
    assert not any(quantization.expected(name) for name in ("lm_head", f"{BLOCK}.mlp.down_proj"))
    assert not quantization.expected("model.embed_tokens", table=True)


def test_a_name_outranks_a_pattern_and_a_pattern_a_class(read):
    groups = (W4, packed_group(["re:.*mlp"], 4, 64), packed_group([f"{BLOCK}.mlp.up_proj"], 4, 32))
    names = ("lm_head", f"{BLOCK}.mlp.down_proj", f"{BLOCK}.mlp.up_proj")
    assert [read(compressed_config(*groups)).scheme(name).group for name in names] == [128, 64, 32]


def test_a_lone_scheme_serves_modules_that_were_renamed(read):
    quantization = read(compressed_config(packed_group(["re:model.language_model"], 4, 64)))
    assert quantization.scheme(f"{BLOCK}.mlp.up_proj").group == 64
