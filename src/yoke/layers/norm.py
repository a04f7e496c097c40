"""RMS norm and layer norm. Every rank holds the whole of a norm."""

from yoke.backends.base import Rows, Vector
from yoke.layers.context import Context


class RMSNorm:
    def __init__(self, context: Context, name: str) -> None:
        self._backend, self._eps = context.backend, context.config.norm_eps
        self._weight = _load(context, f"{name}.weight")
        self._bias: Vector | None = None

    def __call__(self, x: Rows) -> Rows:
        return self._backend.norm(x, self._weight, self._bias, self._eps)


class LayerNorm(RMSNorm):
    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context, name)
        self._bias = _load(context, f"{name}.bias")


def _load(context: Context, name: str) -> Vector:
    return context.backend.vector(context.checkpoint.read(name, (context.config.width,)))
