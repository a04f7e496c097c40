"""Kernels take heads whose size is a multiple of 16, so other heads get zeros as they load.

RoPE pairs the halves of a head, so each half gets half of the zeros.
"""

from torch import Tensor
from torch.nn import functional

from yoke.backends.weights import dense
from yoke.layers.context import Context
from yoke.layers.linear import Axis, Linear, Parts, read_weight
from yoke.model_config import ModelConfig


def pad_heads(config: ModelConfig, x: Tensor) -> Tensor:
    """The last dimension is some heads, side by side."""
    if not config.head_padding:
        return x
    half = config.stored_head_size // 2
    halves = x.unflatten(-1, (x.shape[-1] // half, half))
    return functional.pad(halves, (0, config.head_padding // 2)).flatten(-2)


class ToPaddedHeads(Linear):
    def __init__(self, context: Context, inputs: Axis, parts: Parts) -> None:
        weight, bias = read_weight(context, inputs, parts)
        bias = None if bias is None else pad_heads(context.config, bias)
        self._backend = context.backend
        self.matrix = self._backend.matrix(pad_heads(context.config, dense(weight).T).T.contiguous(), bias)


class FromPaddedHeads(Linear):
    def __init__(self, context: Context, inputs: Axis, parts: Parts) -> None:
        weight, bias = read_weight(context, inputs, parts)
        self._backend = context.backend
        self.matrix = self._backend.matrix(pad_heads(context.config, dense(weight)), bias)
