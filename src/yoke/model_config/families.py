"""For each `model_type`, the fields of its `ModelConfig`."""

from collections.abc import Callable

from yoke.jsonfile import Json
from yoke.model_config.options import TextOptions
from yoke.model_config.rope import FULL, SLIDING, context_length, read_rope
from yoke.model_config.shape import ACTIVATIONS

_NO_BIASES = {"qkv_bias": False, "output_bias": False, "mlp_bias": False}


def _activation(options: TextOptions, key: str, default: str) -> str:
    if (name := options.get(key, default)) not in ACTIVATIONS:
        raise ValueError(f"{key} = {name} is not supported.")
    return ACTIVATIONS[name]


def _decoder(options: TextOptions, **rope_defaults: object) -> Json:
    """What the descendants of Llama share."""
    heads, defaults = options["num_attention_heads"], {"rope_theta": 1e4} | rope_defaults
    rope = read_rope(options, FULL, defaults)
    return {
        "family": "llama",
        "vocab_size": options["vocab_size"],
        "max_positions": context_length(options, rope),
        "layers": options["num_hidden_layers"],
        "width": options["hidden_size"],
        "heads": heads,
        "kv_heads": options.get("num_key_value_heads", heads),
        "head_size": options.get("head_dim", options["hidden_size"] // heads),
        "mlp_width": options["intermediate_size"],
        "norm_eps": options.get("rms_norm_eps", 1e-6),
        "activation": _activation(options, "hidden_act", "silu"),
        "gated_mlp": True,
        "tied_embeddings": options.get("tie_word_embeddings", False),
        "qkv_bias": options.get("attention_bias", False),
        "output_bias": options.get("attention_bias", False),
        "mlp_bias": False,
        "rope": rope,
        "windowed_rope": read_rope(options, SLIDING, defaults),
    }


def _windows(options: TextOptions, window: int | None, has_window: Callable[[int], bool]) -> Json:
    """`has_window` is the family's rule for a file that lists no `layer_types`."""
    layers = range(options["num_hidden_layers"])
    types = options.get("layer_types") or [SLIDING if window and has_window(i) else FULL for i in layers]
    if unknown := set(types) - {FULL, SLIDING}:
        raise ValueError(f"layer_types has {min(unknown)!r}, which is not supported.")
    if len(types) < len(layers):
        raise ValueError(f"layer_types has {len(types)} entries for {len(layers)} layers.")
    windowed = [index for index in layers if types[index] == SLIDING]
    if not windowed:
        return {"windowed_rope": None}
    if not window:
        raise ValueError(f"layer_types has {SLIDING}, but no sliding_window is in use.")
    return {"window": window, "windowed_layers": windowed}


def _qwen_windows(options: TextOptions, first: int) -> Json:
    options.default(sliding_window=4096)
    window = options.get("sliding_window") if options.get("use_sliding_window") else None
    return _windows(options, window, lambda index: index >= first)


def _llama(options: TextOptions) -> Json:
    """As in transformers, a `sliding_window` that a conversion from Mistral left behind has no effect."""
    options.default(max_position_embeddings=2048)
    if options.get("use_sliding_window"):
        raise ValueError("use_sliding_window is not supported for Llama.")
    return _decoder(options) | {"mlp_bias": options.get("mlp_bias", False), "windowed_rope": None}


def _mistral(options: TextOptions) -> Json:
    options.default(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    return (
        _decoder(options) | _NO_BIASES | _windows(options, options.get("sliding_window"), lambda index: True)
    )


def _qwen2(options: TextOptions, **rope_defaults: object) -> Json:
    options.default(max_position_embeddings=32768)
    windows = _qwen_windows(options, options.get("max_window_layers", 28))
    return _decoder(options, **rope_defaults) | _NO_BIASES | {"qkv_bias": True} | windows


def _qwen2_vl(options: TextOptions) -> Json:
    options.default(vocab_size=152064, hidden_size=8192, intermediate_size=29568, num_hidden_layers=80)
    options.default(num_attention_heads=64, num_key_value_heads=8, rms_norm_eps=1e-5, max_window_layers=80)
    return _qwen2(options, rope_theta=1e6, mrope_section=[16, 24, 24]) | {"family": "qwen2_vl"}


def _qwen3(options: TextOptions) -> Json:
    options.default(max_position_embeddings=32768, num_key_value_heads=32, head_dim=128)
    windows = _qwen_windows(options, options.get("max_window_layers", 28))
    return _decoder(options) | {"head_norms": True} | windows


def _qwen3_moe(options: TextOptions) -> Json:
    options.default(max_position_embeddings=32768, num_key_value_heads=4)
    # transformers reads either name, and now writes the second.
    stored = options.get("num_local_experts", options.get("num_experts", 128))
    experts = options.overrides.get("num_experts", stored)
    step, dense = options.get("decoder_sparse_step", 1), set(options.get("mlp_only_layers", []))
    sparse = [i for i in range(options["num_hidden_layers"]) if (i + 1) % step == 0 and i not in dense]
    moe = {
        "experts": experts,
        "chosen": options.get("num_experts_per_tok", 8),
        "width": options.get("moe_intermediate_size", 768),
        "renormalize": options.get("norm_topk_prob", False),
        "layers": sparse,
    }
    own = {"head_norms": True, "moe": moe if experts and sparse else None}
    return _decoder(options) | own | _qwen_windows(options, 0)


def _gemma3(options: TextOptions) -> Json:
    # The published files leave out whatever is at its default.
    options.default(vocab_size=262208, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26)
    options.default(num_attention_heads=8, num_key_value_heads=4, head_dim=256, sliding_window=4096)
    options.default(max_position_embeddings=131072, tie_word_embeddings=True)
    options.values.pop("hidden_act", None)  # it has `hidden_activation` instead
    fields = _decoder(options, rope_theta=1e6)
    fields |= {
        "family": "gemma3",
        "activation": _activation(options, "hidden_activation", "gelu_pytorch_tanh"),
        "head_norms": True,
        "attention_scale": options.get("query_pre_attn_scalar", 256) ** -0.5,
        "windowed_rope": read_rope(options, SLIDING, {"rope_theta": 1e4}, local=True),
        "overflows_float16": True,
    }
    if fields["rope"]["rope_type"] == "linear":  # its files count the stretch already
        fields["max_positions"] = options["max_position_embeddings"]
    window, period = options.get("sliding_window"), options.get("sliding_window_pattern", 6)
    return fields | _windows(options, window, lambda index: (index + 1) % period != 0)


def _gpt2(options: TextOptions) -> Json:
    if options["n_embd"] % options["n_head"]:
        raise ValueError(f"n_head = {options['n_head']} does not divide n_embd = {options['n_embd']}.")
    return {
        "family": "gpt2",
        "vocab_size": options["vocab_size"],
        "max_positions": options["n_positions"],
        "layers": options["n_layer"],
        "width": options["n_embd"],
        "heads": options["n_head"],
        "kv_heads": options["n_head"],
        "head_size": options["n_embd"] // options["n_head"],
        "mlp_width": options.get("n_inner", 4 * options["n_embd"]),
        "norm_eps": options.get("layer_norm_epsilon", 1e-5),
        "activation": _activation(options, "activation_function", "gelu_new"),
        "gated_mlp": False,
        "tied_embeddings": options.get("tie_word_embeddings", True),
        "qkv_bias": True,
        "output_bias": True,
        "mlp_bias": True,
    }


FAMILIES: dict[str, Callable[[TextOptions], Json]] = {
    "gemma3": _gemma3,
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
    "llama": _llama,
    "ministral": _mistral,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen2_5_vl": _qwen2_vl,
    "qwen2_vl": _qwen2_vl,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
}
