"""A mixture of experts. A rank holds whole experts, and every rank holds the router."""

from collections.abc import Callable

from yoke.backends.base import Routing, Rows
from yoke.layers.context import Context
from yoke.layers.linear import Axis, Linear, Projection, read_alike
from yoke.model_config import Moe

Expert = tuple[Projection, Projection, Projection]  # gate, up and down


class Mixture:
    def __init__(self, context: Context, moe: Moe, *, router: str, expert: Callable[[int], Expert]) -> None:
        width, hidden = Axis.whole(context.config.width), Axis.whole(moe.width)
        held = [expert(index) for index in context.shard.experts]
        firsts = read_alike(context, width, [[(gate, hidden), (up, hidden)] for gate, up, _ in held])
        seconds = read_alike(context, hidden, [[(down, width)] for _, _, down in held])
        self._backend, self._activation = context.backend, context.config.activation
        self._router = Linear(context, width, [(Projection(router, exact=True), Axis.whole(moe.experts))])
        routing = Routing(moe.experts, context.shard.experts, moe.chosen, moe.renormalize)
        self._experts = self._backend.experts(routing, zip(firsts, seconds, strict=True))

    def add_to(self, residual: Rows, x: Rows) -> Rows:
        return self._backend.add_experts(residual, x, self._router.matrix, self._experts, self._activation)
