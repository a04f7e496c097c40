"""The parts of a vision encoder. It runs outside a step, on one rank: PyTorch around the back end's products.

Its stream is float32, with a row for each patch. Work goes a slice of rows at a time, so that an image
takes little more memory than its stream, keys and values, and so that the back end shows progress.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from yoke.layers.context import Context
from yoke.layers.linear import Axis, Linear, Projection

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: (1.702 * x).sigmoid_().mul_(x),
}


class Limits(NamedTuple):
    """Of a slice."""

    rows: int
    pairs: int  # of a query and a key


LIMITS = {"cpu": Limits(1024, 2**24), "cuda": Limits(16384, 2**30)}  # by the type of device


class Windows(NamedTuple):
    """Consecutive windows of one size. A row attends to the rows of its window."""

    start: int
    number: int
    size: int


def slices(x: Tensor) -> Iterator[slice]:
    step = LIMITS[x.device.type].rows
    return (slice(start, start + step) for start in range(0, len(x), step))


class Dense:
    """The outputs of the projections `names`, which have biases, side by side."""

    def __init__(self, context: Context, inputs: int, outputs: int, *names: str) -> None:
        parts = [(Projection(name, bias=True, exact=True), Axis.whole(outputs)) for name in names]
        self._backend, self._matrix = context.backend, Linear(context, Axis.whole(inputs), parts).matrix

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.multiply(x.to(self._backend.dtype).contiguous(), self._matrix)


class Convolution(Dense):
    """One without a bias, whose stride is its kernel: a product with each flattened patch."""

    def __init__(self, context: Context, kernel: tuple[int, ...], outputs: int, name: str) -> None:
        weight = context.checkpoint.read(f"{name}.weight", (outputs, *kernel))
        self._backend, self._matrix = context.backend, context.backend.matrix(weight.flatten(1))


def norm(context: Context, name: str, width: int, eps: float, *, rms: bool) -> Callable[[Tensor], Tensor]:
    def load(part: str) -> Tensor:
        return context.checkpoint.read(f"{name}.{part}", (width,)).to(
            context.backend.device, torch.float32, copy=True
        )

    if rms:
        return partial(functional.rms_norm, normalized_shape=[width], weight=load("weight"), eps=eps)
    return partial(
        functional.layer_norm, normalized_shape=[width], weight=load("weight"), bias=load("bias"), eps=eps
    )


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """RoPE, with `turns` as complex numbers. It interleaves the halves of a head, which no score notices."""
    return torch.view_as_real(torch.complex(*x.float().chunk(2, dim=-1)).mul_(turns)).flatten(-2)


def attend(qkv: Tensor, runs: Sequence[Windows]) -> Iterator[tuple[slice, Tensor]]:
    """From [3, heads, rows, D], each slice of rows and its [rows, heads D]."""
    limits = LIMITS[qkv.device.type]
    for start, number, size in runs:
        most = max(1, min(limits.rows, limits.pairs // size))
        # A slice is several whole windows, or some of the queries of one.
        together, stop = max(1, most // size) * size, start + number * size
        for first in range(start, stop, together):
            q, k, v = qkv[:, :, first : min(first + together, stop)].unflatten(2, (-1, size))
            for offset in range(0, size, most):
                y = functional.scaled_dot_product_attention(q[:, :, offset : offset + most], k, v)
                y = y.permute(1, 2, 0, 3).flatten(2).flatten(0, 1)
                yield slice(first + offset, first + offset + len(y)), y
