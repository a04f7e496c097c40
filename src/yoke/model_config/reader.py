"""Reads config.json."""

from pathlib import Path
from typing import Any

import msgspec

from yoke.config import EngineConfig
from yoke.errors import CheckpointError, StartError
from yoke.jsonfile import read_json
from yoke.model_config.shape import ModelConfig

MAX_HEAD_SIZE = 256
_UNSUPPORTED = "model-unsupported"


def read_model_config(folder: Path, settings: EngineConfig | None = None) -> ModelConfig:
    path = folder / "config.json"
    raw = {key: value for key, value in read_json(path).items() if value is not None}
    model_type = str(raw.get("model_type"))
    if model_type not in _READERS:
        raise StartError(
            f"{path}: model_type {model_type!r} is not supported. Yoke runs {', '.join(_READERS)}.",
            _UNSUPPORTED,
        )
    try:
        _refuse_unsupported(raw)
        config = msgspec.convert(_READERS[model_type](raw), ModelConfig)
    except KeyError as error:
        raise CheckpointError(f"{path} lacks {error}.") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise StartError(f"{path}: {error}", _UNSUPPORTED) from None
    if config.head_size % 16 or config.head_size > MAX_HEAD_SIZE:
        raise StartError(
            f"{path}: the head size is {config.head_size}, not a multiple of 16 up to {MAX_HEAD_SIZE}.",
            _UNSUPPORTED,
        )
    if config.heads % config.kv_heads:
        raise StartError(
            f"{path}: {config.heads} query heads cannot share {config.kv_heads} KV heads evenly.",
            _UNSUPPORTED,
        )
    return config


# Options that change the equations, each with the only value that the models implement.
_FIXED = {
    "add_cross_attention": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_sliding_window": False,
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    options = raw | _rope(raw)
    for key, value in _FIXED.items():
        if options.get(key, value) != value:
            raise ValueError(f"{key} = {options[key]} is not supported.")
    for name in raw.get("architectures", []):
        if not name.endswith(("ForCausalLM", "LMHeadModel")):
            raise ValueError(f"{name} does not generate text.")


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported.")
    return _ACTIVATIONS[name]


def _rope(raw: dict[str, Any]) -> dict[str, Any]:
    """Newer files keep everything in `rope_parameters`; older ones have `rope_theta` and `rope_scaling`."""
    rope: dict[str, Any] = raw.get("rope_scaling") or raw.get("rope_parameters", {})
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("rope_parameters that differ between layers are not supported.")
    theta = raw.get("rope_parameters", {}).get("rope_theta", raw.get("rope_theta", 10_000))
    return {"rope_theta": theta, "rope_type": rope.get("type", "default")} | rope


def _llama(raw: dict[str, Any]) -> dict[str, Any]:
    heads = raw["num_attention_heads"]
    return {
        "family": "llama",
        "vocab_size": raw["vocab_size"],
        "max_positions": raw.get("max_position_embeddings", 2048),
        "layers": raw["num_hidden_layers"],
        "width": raw["hidden_size"],
        "heads": heads,
        "kv_heads": raw.get("num_key_value_heads", heads),
        "head_size": raw.get("head_dim", raw["hidden_size"] // heads),
        "mlp_width": raw["intermediate_size"],
        "norm_eps": raw.get("rms_norm_eps", 1e-6),
        "activation": _activation(raw.get("hidden_act", "silu")),
        "gated_mlp": True,
        "tied_embeddings": raw.get("tie_word_embeddings", False),
        "qkv_bias": raw.get("attention_bias", False),
        "output_bias": raw.get("attention_bias", False),
        "mlp_bias": raw.get("mlp_bias", False),
        "rope": _rope(raw),
    }


def _qwen2(raw: dict[str, Any]) -> dict[str, Any]:
    """Qwen2 is Llama with biases on the query, key and value projections."""
    llama = _llama({"max_position_embeddings": 32768} | raw)
    return llama | {"qkv_bias": True, "output_bias": False, "mlp_bias": False}


def _gpt2(raw: dict[str, Any]) -> dict[str, Any]:
    return {
        "family": "gpt2",
        "vocab_size": raw["vocab_size"],
        "max_positions": raw["n_positions"],
        "layers": raw["n_layer"],
        "width": raw["n_embd"],
        "heads": raw["n_head"],
        "kv_heads": raw["n_head"],
        "head_size": raw["n_embd"] // raw["n_head"],
        "mlp_width": raw.get("n_inner", 4 * raw["n_embd"]),
        "norm_eps": raw.get("layer_norm_epsilon", 1e-5),
        "activation": _activation(raw.get("activation_function", "gelu_new")),
        "gated_mlp": False,
        "tied_embeddings": raw.get("tie_word_embeddings", True),
        "qkv_bias": True,
        "output_bias": True,
        "mlp_bias": True,
    }


_READERS = {"gpt2": _gpt2, "llama": _llama, "qwen2": _qwen2}
