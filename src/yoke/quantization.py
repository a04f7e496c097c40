"""How a model's weights are quantized, read from its config."""

from pathlib import Path
from typing import Any

import msgspec

from yoke.errors import StartError


class Quantization(msgspec.Struct, frozen=True):
    method: str


def read_quantization(raw: dict[str, Any], folder: Path, wanted: str | None) -> Quantization | None:
    """`raw` is the whole of config.json, and `wanted` is --quantization."""
    if wanted or raw.get("quantization_config"):
        raise StartError("quantization_config and --quantization are not supported.", "model-unsupported")
    return None
