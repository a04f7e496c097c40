"""What each option of a checkpoint may hold. The limits lie far above any published model.

An option is checked as it is read, so nothing is ever sized by a value that is out of range.
"""

from typing import Annotated, Any

from msgspec import Meta

from yoke.jsonfile import Json


def _between(least: float, most: float) -> Any:
    return Annotated[type(least), Meta(ge=least, le=most)]


def _channels(kind: Any) -> Any:
    return Annotated[list[kind], Meta(min_length=3, max_length=3)]


def _all(keys: str, kind: Any) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), kind)


_INDEX, _LENGTH, _POSITIVE = _between(0, 2**31 - 1), _between(1, 2**62), _between(1e-9, 1e15)

KINDS: dict[str, Any] = {
    **_all("num_hidden_layers n_layer depth", _between(1, 1024)),
    **_all("num_attention_heads num_key_value_heads n_head num_heads", _between(1, 1024)),
    **_all("hidden_size n_embd embed_dim out_hidden_size head_dim", _between(1, 2**17)),
    **_all("intermediate_size n_inner moe_intermediate_size", _between(1, 2**20)),
    **_all("vocab_size n_positions", _between(1, 2**24)),
    **_all("num_experts num_local_experts", _between(0, 4096)),
    **_all("num_experts_per_tok", _between(1, 256)),
    **_all("max_position_embeddings original_max_position_embeddings chunk_size", _LENGTH),
    **_all("sliding_window", _between(0, 2**62)),
    **_all("decoder_sparse_step sliding_window_pattern", _LENGTH),
    **_all("max_window_layers image_token_id video_token_id", _INDEX),
    **_all("mlp_only_layers fullatt_block_indexes mrope_section", list[_INDEX]),  # type: ignore[valid-type]
    **_all("rms_norm_eps layer_norm_epsilon", _between(0.0, 1.0)),
    **_all("query_pre_attn_scalar", _POSITIVE),
    **_all("attention_bias mlp_bias tie_word_embeddings use_sliding_window norm_topk_prob", bool),
    **_all("hidden_act hidden_activation activation_function", str),
    **_all("architectures layer_types", list[str]),
    **_all("text_config vision_config rope_parameters rope_scaling dual_chunk_attention_config", Json),
    # RoPE
    **_all("full_attention sliding_attention", Json),
    **_all("rope_type type", str),
    **_all("rope_theta rope_local_base_freq", _between(1.001, 1e15)),
    **_all("factor low_freq_factor high_freq_factor beta_fast beta_slow", _POSITIVE),
    **_all("attention_factor attn_factor", _POSITIVE),
    **_all("mscale mscale_all_dim", _between(0.0, 1e9)),
    **_all("truncate", bool),
    # The vision encoder and its image processor
    **_all("patch_size", _between(1, 128)),
    **_all("spatial_merge_size temporal_patch_size", _between(1, 16)),
    **_all("mlp_ratio", _between(0.01, 64.0)),
    **_all("window_size max_pixels longest_edge", _LENGTH),
    **_all("min_pixels shortest_edge", _between(1, 2**26)),
    **_all("resample", _between(0, 5)),
    **_all("rescale_factor", _POSITIVE),
    **_all("image_mean", _channels(_between(-1e9, 1e9))),
    **_all("image_std", _channels(_POSITIVE)),
    **_all("image_processor size", Json),
}
