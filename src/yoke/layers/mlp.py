"""The feed-forward layer, split by its hidden columns."""

from yoke.backends.base import Rows
from yoke.layers.context import Context
from yoke.layers.linear import Axis, Linear, Projection


class MLP:
    """down(activation(up(x))), or with a gate, down(activation(gate(x)) * up(x))."""

    def __init__(
        self, context: Context, *, up: Projection, down: Projection, gate: Projection | None = None
    ) -> None:
        width, hidden = Axis.whole(context.config.width), Axis(context.config.mlp_width, context.shard.mlp)
        parts = [(gate, hidden), (up, hidden)] if gate else [(up, hidden)]
        self._up = Linear(context, width, parts, gated=gate is not None)
        self.down = Linear(context, hidden, [(down, width)])
        self._activation = context.config.activation

    def __call__(self, x: Rows) -> Rows:
        """What `down` reads."""
        return self._up(x, self._activation)

    def add_to(self, residual: Rows, x: Rows) -> Rows:
        return self.down.add_to(residual, self(x))
