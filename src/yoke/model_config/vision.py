"""The vision encoder's shape, from `vision_config`, and the image processor's settings."""

from pathlib import Path

from yoke.jsonfile import Json, present, read_json
from yoke.model_config.options import Options
from yoke.model_config.shape import ACTIVATIONS

_ACTIVATIONS = ACTIVATIONS | {"gelu": "gelu", "quick_gelu": "quick_gelu"}
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_BICUBIC = 3


def read_vision(whole: Options, folder: Path) -> Json:
    """The fields of a `Vision`."""
    tower = Options(present(whole.get("vision_config", {})))
    tower.default(patch_size=14, spatial_merge_size=2, temporal_patch_size=2)
    rope = tower.under("rope_parameters")
    if rope.get("rope_type", "axial") not in ("axial", "default"):
        raise ValueError(f"vision_config's rope_type {rope['rope_type']!r} is not supported.")
    if tower.get("in_channels", 3) != 3:
        raise ValueError(f"vision_config's in_channels = {tower['in_channels']} is not supported.")
    fields = TOWERS[whole["model_type"]](tower) | _preparation(folder, tower)
    if fields["activation"] not in _ACTIVATIONS:
        raise ValueError(f"vision_config's hidden_act {fields['activation']!r} is not supported.")
    return fields | {
        "layers": tower.get("depth", 32),
        "heads": tower.get("num_heads", 16),
        "activation": _ACTIVATIONS[fields["activation"]],
        "rope_theta": rope.get("rope_theta", tower.get("rope_theta", 1e4)),
        "patch_size": tower["patch_size"],
        "merge_size": tower["spatial_merge_size"],
        "frames": tower["temporal_patch_size"],
        "image_token": whole.get("image_token_id", 151655),
        "video_token": whole.get("video_token_id", 151656),
    }


def _qwen2_vl(tower: Options) -> Json:
    width = tower.get("embed_dim", 1280)
    return {
        "width": width,
        "mlp_width": int(width * tower.get("mlp_ratio", 4)),
        "gated_mlp": False,
        "activation": tower.get("hidden_act", "quick_gelu"),
        "output_width": tower.get("hidden_size", 3584),
        "window": None,
        "whole_layers": [],
    }


def _qwen2_5_vl(tower: Options) -> Json:
    window, side = tower.get("window_size", 112), tower["spatial_merge_size"] * tower["patch_size"]
    if window < side:
        raise ValueError(f"vision_config's window_size = {window} is less than a token's {side} pixels.")
    return {
        "width": tower.get("hidden_size", 3584),
        "mlp_width": tower.get("intermediate_size", 3420),
        "gated_mlp": True,
        "activation": tower.get("hidden_act", "silu"),
        "output_width": tower.get("out_hidden_size", 3584),
        "window": window // side,
        "whole_layers": tower.get("fullatt_block_indexes", [7, 15, 23, 31]),
    }


TOWERS = {"qwen2_vl": _qwen2_vl, "qwen2_5_vl": _qwen2_5_vl}


def _preparation(folder: Path, tower: Options) -> Json:
    given = Options(_image_processor(folder))
    fixed = {
        "do_resize": True,
        "patch_size": tower["patch_size"],
        "merge_size": tower["spatial_merge_size"],
        "temporal_patch_size": tower["temporal_patch_size"],
    }
    for key, value in fixed.items():
        if given.get(key, value) != value:
            raise ValueError(f"the image processor's {key} is {given[key]}, and the model needs {value}.")
    size = given.under("size")
    for key in ("image_mean", "image_std"):
        if isinstance(given.values.get(key), int | float):  # one number for the three channels
            given.values[key] = [given.values[key]] * 3
    normalized = given.get("do_normalize", True)
    return {
        "min_pixels": given.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels", 56**2),
        "max_pixels": given.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels", 1003520),
        "resample": given.get("resample", _BICUBIC),
        "rescale": given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1,
        "mean": given.get("image_mean", _CLIP_MEAN) if normalized else (0, 0, 0),
        "std": given.get("image_std", _CLIP_STD) if normalized else (1, 1, 1),
    }


def _image_processor(folder: Path) -> Json:
    """Newer checkpoints keep it inside the processor's file. A bare shape has neither file."""
    new, old = folder / "processor_config.json", folder / "preprocessor_config.json"
    nested: Json | None = Options(read_json(new)).get("image_processor") if new.exists() else None
    return nested or (read_json(old) if old.exists() else {})
