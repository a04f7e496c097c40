"""Causal self-attention over the paged cache, split by heads."""

from collections.abc import Callable

from yoke.backends.base import Cache, HeadNorms, Heads, Rows, Vector
from yoke.layers.context import Context
from yoke.layers.linear import Axis, Linear, Projection
from yoke.layers.padding import FromPaddedHeads, ToPaddedHeads
from yoke.model_config import Rope


class Attention:
    def __init__(
        self,
        context: Context,
        layer: int,
        *,
        query: Projection,
        key: Projection,
        value: Projection,
        output: Projection,
        norms: HeadNorms | None = None,
    ) -> None:
        config, shard, size = context.config, context.shard, context.config.stored_head_size
        width = Axis.whole(config.width)
        queries = Axis(config.heads * size, shard.heads.times(size))
        kv = Axis(config.kv_heads * size, shard.kv_heads.times(size))
        to_heads, from_heads = (ToPaddedHeads, FromPaddedHeads) if config.head_padding else (Linear, Linear)
        self._qkv = to_heads(context, width, [(query, queries), (key, kv), (value, kv)])
        self.output = from_heads(context, queries, [(output, width)])
        self._backend, self._norms = context.backend, norms
        windowed = layer in config.windowed_layers
        self._rope = config.windowed_rope if windowed else config.rope
        sections: tuple[int, ...] = ()
        if self._rope and config.vision:
            time, rows, columns = self._rope.mrope_section
            sections = (time, rows, columns + config.head_padding // 2)
        self._heads = Heads(
            shard.heads,
            shard.kv_heads,
            config.heads // config.kv_heads,
            config.head_size,
            window=config.window if windowed else None,
            scale=config.attention_scale or size**-0.5,
            sections=sections,
        )
        self.token_bytes = 2 * len(shard.kv_heads) * config.head_size * self._backend.kv_bytes
        context.cached.append(self)

    def allocate(self, blocks: int, block_size: int, rotation: Callable[[Rope], Vector]) -> None:
        self._cache: Cache = self._backend.cache(self._heads, blocks, block_size)
        self._rotation = rotation(self._rope) if self._rope else None

    def __call__(self, x: Rows) -> Rows:
        """What `output` reads."""
        return self._backend.attention(self._qkv(x), self._heads, self._cache, self._rotation, self._norms)

    def add_to(self, residual: Rows, x: Rows) -> Rows:
        return self.output.add_to(residual, self(x))
