"""Reads config.json, and refuses what cannot run."""

from pathlib import Path
from typing import Any

import msgspec

from yoke.config import EngineConfig
from yoke.errors import CheckpointError, StartError
from yoke.jsonfile import read_json
from yoke.model_config.families import FAMILIES
from yoke.model_config.options import Options, TextOptions, overridden
from yoke.model_config.shape import ModelConfig
from yoke.model_config.vision import TOWERS, read_vision
from yoke.quantization import read_quantization

MAX_HEAD_SIZE = 256
_MAX_POSITIONS = 2**24  # RoPE's angles are float32, which counts no further
_HEAD_STEP = 16
_UNSUPPORTED = "model-unsupported"
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# Options that change the equations, each with the only value that the models implement.
_FIXED: dict[str, Any] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
}


def read_model_config(folder: Path, settings: EngineConfig) -> ModelConfig:
    path = folder / "config.json"
    file = read_json(path)
    raw = overridden(file, settings.hf_overrides)
    source = f"{path} with --hf-overrides" if settings.hf_overrides else path
    model_type = str(raw.get("model_type"))
    if model_type not in FAMILIES:
        raise StartError(
            f"{source}: model_type {model_type!r} is not supported. Yoke runs {', '.join(FAMILIES)}.",
            _UNSUPPORTED,
        )
    try:
        whole, options = Options(raw), TextOptions(file, settings.hf_overrides)
        _refuse_options(whole, options)
        fields = FAMILIES[model_type](options)
        if model_type in TOWERS and not settings.language_model_only:
            fields["vision"] = read_vision(whole, folder)
        config = msgspec.convert(fields, ModelConfig)
        _refuse_shapes(config)
    except KeyError as error:
        raise CheckpointError(f"{source} lacks {error}.") from None
    except ValueError as error:
        raise StartError(f"{source}: {error}", _UNSUPPORTED) from None
    padding, positions = -config.head_size % _HEAD_STEP, config.max_positions
    if settings.allow_long_max_model_len and config.rope and not options.get("dual_chunk_attention_config"):
        positions = max(positions, settings.max_model_len or 0)
    return msgspec.structs.replace(
        config,
        head_size=config.head_size + padding,
        head_padding=padding,
        max_positions=min(positions, _MAX_POSITIONS),
        window=config.window and min(config.window, _MAX_POSITIONS),
        quantization=read_quantization(
            raw, folder, settings.quantization, dummy=settings.load_format == "dummy"
        ),
    )


def _refuse_options(whole: Options, options: Options) -> None:
    for key, value in _FIXED.items():
        if options.get(key, value) != value:
            raise ValueError(f"{key} = {options[key]} is not supported.")
    for name in whole.get("architectures", []):
        if not name.endswith(_GENERATORS):
            raise ValueError(f"architectures has {name}, which does not generate text.")


def _refuse_shapes(config: ModelConfig) -> None:
    if config.head_size % 2 or config.head_size > MAX_HEAD_SIZE:
        raise ValueError(f"the head size is {config.head_size}, not an even number up to {MAX_HEAD_SIZE}.")
    if config.heads % config.kv_heads:
        raise ValueError(f"{config.heads} query heads cannot share {config.kv_heads} KV heads evenly.")
    if config.moe and config.moe.chosen > config.moe.experts:
        raise ValueError(f"num_experts_per_tok is {config.moe.chosen}, of {config.moe.experts} experts.")
    if tower := config.vision:
        for sections in (rope.mrope_section for rope in (config.rope, config.windowed_rope) if rope):
            if len(sections) != 3 or 2 * sum(sections) != config.head_size:
                raise ValueError(f"mrope_section = {list(sections)} is not three parts of half a head.")
        if tower.output_width != config.width:
            raise ValueError(
                f"vision_config gives {tower.output_width} columns to a width of {config.width}."
            )
        if tower.width % (4 * tower.heads):
            raise ValueError(
                f"vision_config's {tower.heads} heads need a width that {4 * tower.heads} divides."
            )
