"""One linear layer, holding a shard of one or more of the checkpoint's projections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from yoke.backends.base import Rows
from yoke.backends.weights import Weight
from yoke.errors import CheckpointError
from yoke.layers.context import Context
from yoke.layers.formats.joining import Part, common_form, form_of, join
from yoke.layers.formats.opening import open_part
from yoke.layers.formats.stored import Source, cut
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
    # Or it has no ".weight" and is [count, outputs, inputs], of which this is one: (index, count).
    slab: tuple[int, int] | None = None
    exact: bool = False  # quantizing at load leaves it alone
    table: bool = False  # the embedding, which a quantization_config tells from linear layers


@dataclass(frozen=True)
class Axis:
    """A dimension's size in the whole model, and the part of it that this rank holds."""

    size: int
    held: Span

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, Span(0, size))


Parts = Sequence[tuple[Projection, Axis]]  # each with its outputs


class Linear:
    """The outputs of `parts`, side by side, from one product."""

    def __init__(self, context: Context, inputs: Axis, parts: Parts, *, gated: bool = False) -> None:
        self._backend = context.backend
        self.matrix = self._backend.matrix(*read_weight(context, inputs, parts), gated=gated)

    def __call__(self, x: Rows, activation: Activation | None = None) -> Rows:
        return self._backend.linear(x, self.matrix, activation)

    def add_to(self, residual: Rows, x: Rows) -> Rows:
        return self._backend.add_linear(residual, x, self.matrix)


def read_weight(context: Context, inputs: Axis, parts: Parts) -> tuple[Weight, torch.Tensor | None]:
    """This rank's slices of `parts` as one weight, and their bias."""
    opened = _open(context, inputs, parts)
    biases = []
    for projection, outputs in parts:
        # Ranks that split the inputs sum their products, so only the holder of the first adds the bias.
        if projection.bias and inputs.held and inputs.held.start == 0:
            source = _source(context, inputs, projection, outputs)
            biases.append(source.read("bias", (source.outputs,))[cut(source.held_outputs)])
    form = form_of(opened)
    if form and form.has_order and parts[0][0].table:
        form = None  # a row is looked up as it lies
    return join(opened, form), torch.cat(biases) if biases else None


def read_alike(context: Context, inputs: Axis, weights: Sequence[Parts]) -> Iterator[Weight]:
    """Weights without biases, one at a time and all in one format, as a layer's experts must be."""
    form = None
    if context.config.quantization:
        form = common_form([form_of(_open(context, inputs, parts)) for parts in weights])
    return (join(_open(context, inputs, parts), form) for parts in weights)


def _open(context: Context, inputs: Axis, parts: Parts) -> list[Part]:
    opened = []
    for projection, outputs in parts:
        source, quantization = _source(context, inputs, projection, outputs), context.config.quantization
        opened.append(open_part(source, quantization, table=projection.table, exact=projection.exact))
        # AutoGPTQ gave a bias of zeros to projections that had none.
        spare = not projection.bias and source.has("qweight") and source.has("bias")
        if spare and source.read("bias", (source.outputs,)).any():
            raise CheckpointError(f"{source.name} has a bias, but config.json implies none.")
    return opened


def _source(context: Context, inputs: Axis, projection: Projection, outputs: Axis) -> Source:
    size, held = outputs.size * projection.stacked, outputs.held.plus(outputs.size * projection.index)
    name, transposed, slab = projection.name, projection.transposed, projection.slab
    return Source(context.checkpoint, name, size, inputs.size, held, inputs.held, transposed, slab)
