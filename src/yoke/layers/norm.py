"""RMS norm and layer norm. Every rank holds the whole of a norm."""

from yoke.backends.base import HeadNorms, Rows, Vector
from yoke.layers.context import Context
from yoke.layers.linear import Linear
from yoke.layers.padding import pad_heads


class RMSNorm:
    """It scales by `offset` plus the stored weight."""

    def __init__(self, context: Context, name: str, offset: float = 0.0) -> None:
        self._backend, self._eps = context.backend, context.config.norm_eps
        self._weight = _load(context, f"{name}.weight", offset)
        self._bias: Vector | None = None

    def __call__(self, x: Rows) -> Rows:
        return self._backend.norm(x, self._weight, self._bias, self._eps)

    def add_to(self, residual: Rows, linear: Linear, x: Rows) -> Rows:
        """The residual stream plus the norm of linear(x)."""
        return self._backend.add_normed(residual, x, linear.matrix, self._weight, self._eps)


class LayerNorm(RMSNorm):
    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context, name)
        self._bias = _load(context, f"{name}.bias")


def head_norms(context: Context, *, query: str, key: str, offset: float = 0.0) -> HeadNorms:
    config = context.config
    share = config.stored_head_size / config.head_size  # padding lowers the mean square by this factor

    def load(name: str) -> Vector:
        weight = context.checkpoint.read(f"{name}.weight", (config.stored_head_size,)).float() + offset
        return context.backend.vector(pad_heads(config, weight * share**0.5))

    return HeadNorms(load(query), load(key), config.norm_eps * share)


def _load(context: Context, name: str, offset: float = 0.0) -> Vector:
    return context.backend.vector(context.checkpoint.read(name, (context.config.width,)).float() + offset)
