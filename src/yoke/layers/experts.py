"""A mixture of experts. A rank holds whole experts, and every rank holds the router."""

from collections.abc import Callable

from yoke.backends.base import Routing, Rows
from yoke.backends.weights import Weight
from yoke.layers.context import Context
from yoke.layers.linear import Axis, Linear, Projection, read_weight
from yoke.model_config import Moe

Expert = tuple[Projection, Projection, Projection]  # gate, up and down


class Mixture:
    def __init__(self, context: Context, moe: Moe, *, router: str, expert: Callable[[int], Expert]) -> None:
        width, hidden = Axis.whole(context.config.width), Axis.whole(moe.width)

        def read(index: int) -> tuple[Weight, Weight]:
            gate, up, down = expert(index)
            first, _ = read_weight(context, width, [(gate, hidden), (up, hidden)])
            second, _ = read_weight(context, hidden, [(down, width)])
            return first, second

        self._backend, self._activation = context.backend, context.config.activation
        self._router = Linear(context, width, [(Projection(router, exact=True), Axis.whole(moe.experts))])
        routing = Routing(moe.experts, context.shard.experts, moe.chosen, moe.renormalize)
        self._experts = self._backend.experts(routing, map(read, routing.held))

    def add_to(self, residual: Rows, x: Rows) -> Rows:
        return self._backend.add_experts(residual, x, self._router.matrix, self._experts, self._activation)
