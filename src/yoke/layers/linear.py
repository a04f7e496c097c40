"""One linear layer, holding a shard of one or more of the checkpoint's projections."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from yoke.backends.base import Rows
from yoke.backends.weights import Weight
from yoke.layers.context import Context
from yoke.model_config import Activation
from yoke.shard import Span


@dataclass(frozen=True)
class Projection:
    """Where a projection lies in the checkpoint."""

    name: str  # without ".weight"
    bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs]
    # One tensor may stack several projections of one size along its outputs.
    index: int = 0
    stacked: int = 1
    exact: bool = False  # quantizing at load leaves it alone


@dataclass(frozen=True)
class Axis:
    """A dimension's size in the whole model, and the part of it that this rank holds."""

    size: int
    held: Span

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, Span(0, size))


class Linear:
    """The outputs of `parts`, side by side, from one product."""

    def __init__(
        self, context: Context, inputs: Axis, parts: Sequence[tuple[Projection, Axis]], *, gated: bool = False
    ) -> None:
        self._backend = context.backend
        self.matrix = self._backend.matrix(*read_weight(context, inputs, parts), gated=gated)

    def __call__(self, x: Rows, activation: Activation | None = None) -> Rows:
        return self._backend.linear(x, self.matrix, activation)

    def add_to(self, residual: Rows, x: Rows) -> Rows:
        return self._backend.add_linear(residual, x, self.matrix)


def read_weight(
    context: Context, inputs: Axis, parts: Sequence[tuple[Projection, Axis]]
) -> tuple[Weight, torch.Tensor | None]:
    """This rank's slices of `parts` as one weight, and their bias."""
    weights, biases = [], []
    for projection, outputs in parts:
        size, held = outputs.size * projection.stacked, outputs.held.plus(outputs.size * projection.index)
        name = f"{projection.name}.weight"
        if projection.transposed:
            weights.append(context.checkpoint.read(name, (inputs.size, size), inputs.held, held).T)
        else:
            weights.append(context.checkpoint.read(name, (size, inputs.size), held, inputs.held))
        # Ranks that split the inputs sum their products, so only the holder of the first adds the bias.
        if projection.bias and inputs.held and inputs.held.start == 0:
            biases.append(context.checkpoint.read(f"{projection.name}.bias", (size,), held))
    weight = weights[0] if len(weights) == 1 else torch.cat(weights)
    return weight, torch.cat(biases) if biases else None
