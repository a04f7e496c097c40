"""Causal self-attention over the paged cache, split by heads."""

from yoke.backends.base import Cache, Heads, Rows, Vector
from yoke.layers.context import Context
from yoke.layers.linear import Axis, Linear, Projection


class Attention:
    def __init__(
        self, context: Context, *, query: Projection, key: Projection, value: Projection, output: Projection
    ) -> None:
        config, shard, size = context.config, context.shard, context.config.head_size
        width = Axis.whole(config.width)
        queries = Axis(config.heads * size, shard.heads.times(size))
        kv = Axis(config.kv_heads * size, shard.kv_heads.times(size))
        self._qkv = Linear(context, width, [(query, queries), (key, kv), (value, kv)])
        self._output = Linear(context, queries, [(output, width)])
        self._backend = context.backend
        self._heads = Heads(shard.heads, shard.kv_heads, config.heads // config.kv_heads, size)
        self.token_bytes = 2 * len(kv.held) * self._backend.kv_bytes
        context.cached.append(self)

    def allocate(self, blocks: int, block_size: int, rotation: Vector | None) -> None:
        self._cache: Cache = self._backend.cache(self._heads, blocks, block_size)
        self._rotation = rotation

    def add_to(self, residual: Rows, x: Rows) -> Rows:
        attended = self._backend.attention(self._qkv(x), self._heads, self._cache, self._rotation)
        return self._output.add_to(residual, attended)
