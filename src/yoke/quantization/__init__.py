"""How a model's weights are quantized, from its config and --quantization. `layers.formats` reads them."""

from yoke.quantization.reader import read_quantization
from yoke.quantization.scheme import GROUP_STEP, PADDED_STEP, Kind, Quantization, Scheme

__all__ = ["GROUP_STEP", "PADDED_STEP", "Kind", "Quantization", "Scheme", "read_quantization"]
