"""RoPE's settings for each type of layer.

Older files have `rope_theta` and `rope_scaling`. Newer ones have `rope_parameters`, which may hold an
object for each type of layer. An override may be in either layout, whichever the file is in.
"""

import math
from collections.abc import Iterator

from yoke.jsonfile import Json, present
from yoke.model_config.options import Options, TextOptions
from yoke.model_config.shape import Rope

FULL, SLIDING = "full_attention", "sliding_attention"

_LAYOUTS = ("rope_parameters", "rope_scaling")
_UNSCALED = ("rope_theta", "mrope_section")  # what outlasts a change of the type of scaling
_NEEDED = {"default": [], "linear": ["factor"], "llama3": ["factor"], "yarn": []}
_YARN_SCALES = ("mscale", "mscale_all_dim", "attn_factor")
_REMARKS = ("finetuned", "max_position_embeddings")  # which change no angle
_NEUTRAL = {"partial_rotary_factor": 1, "extrapolation_factor": 1, "mrope_interleaved": False}


def read_rope(options: TextOptions, layer_type: str, defaults: Json, *, local: bool = False) -> Json:
    """The fields of a `Rope`. A `local` one has a theta of its own, and takes no scaling meant for all."""
    rope = {"rope_type": "default"} | defaults
    for change in _changes(options, layer_type, local):
        if change.get("rope_type", rope["rope_type"]) != rope["rope_type"]:
            rope = {key: rope[key] for key in _UNSCALED if key in rope}
        rope |= change
    if rope["rope_type"] not in _NEEDED:
        raise ValueError(f"rope_type {rope['rope_type']!r} is not supported. Yoke has {', '.join(_NEEDED)}.")
    for key in _NEEDED[rope["rope_type"]]:
        if key not in rope:
            raise KeyError(key)
    for key in sorted(rope.keys() - {*Rope.__struct_fields__, *_YARN_SCALES, *_REMARKS}):
        if rope[key] != _NEUTRAL.get(key):
            raise ValueError(f"RoPE's {key} = {rope[key]} is not supported.")
    positions, key = options["max_position_embeddings"], "original_max_position_embeddings"
    if rope["rope_type"] in ("llama3", "yarn"):
        rope[key] = options.get(key, rope.get(key, positions))
    if rope["rope_type"] == "yarn":
        rope.setdefault("factor", positions / rope[key])
        rope.setdefault("attention_factor", _attention_factor(rope))
    return rope


def context_length(options: TextOptions, rope: Json) -> int:
    """As in vLLM, linear scaling and YaRN lengthen the context, and llama3's is in the file already."""
    positions: int = options["max_position_embeddings"]
    if rope["rope_type"] == "linear":
        positions = max(positions, int(positions * rope["factor"]))
    elif rope["rope_type"] == "yarn":
        positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    # Within its first chunk, dual-chunk attention is the ordinary kind.
    if chunks := options.get("dual_chunk_attention_config"):
        positions = min(positions, Options(chunks)["chunk_size"])
    return positions


def _changes(options: TextOptions, layer_type: str, local: bool) -> Iterator[Json]:
    """What the file and the overrides say of this type of layer, from the lowest rank to the highest."""
    for source in (options.file, options.overrides):
        if (theta := source.get("rope_local_base_freq" if local else "rope_theta")) is not None:
            yield {"rope_theta": theta}
        for key in _LAYOUTS:
            given = source.under(key)
            if source.get(key) is None:
                removed = source is options.overrides and key in source.values
                if removed and not any(map(source.get, _LAYOUTS)):
                    yield {"rope_type": "default"}
            elif given.values.keys() & {FULL, SLIDING}:
                yield _spelled(given.under(layer_type))
            elif not local:
                yield _spelled(given)


def _spelled(given: Options) -> Json:
    """In today's words: `type` is now `rope_type`, and M-RoPE is no type."""
    change = {key: given[key] for key in present(given.values)}
    if kind := change.get("rope_type", change.pop("type", None)):
        change["rope_type"] = "default" if kind == "mrope" else kind
    return change


def _attention_factor(rope: Json) -> float:
    """YaRN sharpens attention by the logarithm of the stretch. `attn_factor` is vLLM's further factor."""
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return float((1 + growth) * rope.get("attn_factor", 1))
