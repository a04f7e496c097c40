"""RMS norm and layer norm. Every rank holds the whole of a norm."""

from yoke.backends.base import HeadNorms, Rows, Vector
from yoke.layers.context import Context
from yoke.layers.linear import Linear


class RMSNorm:
    """It scales by `offset` plus the stored weight."""

    def __init__(self, context: Context, name: str, offset: float = 0.0) -> None:
        self._backend, self._eps = context.backend, context.config.norm_eps
        self._weight = _load(context, f"{name}.weight", context.config.width, offset)
        self._bias: Vector | None = None

    def __call__(self, x: Rows) -> Rows:
        return self._backend.norm(x, self._weight, self._bias, self._eps)

    def add_to(self, residual: Rows, linear: Linear, x: Rows) -> Rows:
        """The residual stream plus the norm of linear(x)."""
        return self._backend.add_normed(residual, x, linear.matrix, self._weight, self._eps)


class LayerNorm(RMSNorm):
    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context, name)
        self._bias = _load(context, f"{name}.bias", context.config.width)


def head_norms(context: Context, *, query: str, key: str, offset: float = 0.0) -> HeadNorms:
    size = context.config.head_size
    query_weight, key_weight = (_load(context, f"{name}.weight", size, offset) for name in (query, key))
    return HeadNorms(query_weight, key_weight, context.config.norm_eps)


def _load(context: Context, name: str, size: int, offset: float = 0.0) -> Vector:
    return context.backend.vector(context.checkpoint.read(name, (size,)).float() + offset)
