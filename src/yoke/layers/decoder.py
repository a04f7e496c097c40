"""The frame that every family fills in: an embedding, a stack of blocks, a norm and a head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from torch import Tensor

from yoke.backends.base import Rows, Vector
from yoke.image import Image
from yoke.layers.context import Context
from yoke.layers.padding import pad_heads
from yoke.layers.rope import rotation_table
from yoke.layers.vocabulary import Vocabulary
from yoke.model_config import Rope

Layer = Callable[[Rows], Rows]
Encoder = Callable[[Image], Tensor]
Progress = Callable[[], None]


@dataclass(frozen=True)
class Blueprint:
    """How to build each part of a model. A rank builds only the parts that it holds."""

    vocabulary: Vocabulary
    block: Callable[[int], Layer]
    final_norm: Callable[[], Layer]
    encoder: Callable[[Progress], Encoder] | None = None


class Decoder:
    """A stage of a pipeline is the same model, with parts absent."""

    def __init__(self, context: Context, blueprint: Blueprint, progress: Progress) -> None:
        self._context, self._vocabulary = context, blueprint.vocabulary
        layers = context.shard.layers
        self._first, self._last = layers.start == 0, layers.stop == context.config.layers
        if self._first:
            self._vocabulary.load_embedding()
        self.sees = False
        if blueprint.encoder and context.rank == 0:
            self.sees, self._encoder = True, blueprint.encoder(progress)
        self._blocks: list[Layer] = []
        for index in layers:
            self._blocks.append(blueprint.block(index))
            progress()
        if self._last:
            self._final_norm = blueprint.final_norm()
            self._vocabulary.load_head()

    @property
    def token_bytes(self) -> int:
        """Bytes of cache that a token takes."""
        return sum(layer.token_bytes for layer in self._context.cached)

    def allocate(self, blocks: int, block_size: int, max_model_len: int) -> None:
        context = self._context

        @cache
        def rotation(rope: Rope) -> Vector:
            table = rotation_table(rope, context.config.stored_head_size, max_model_len)
            return context.backend.vector(pad_heads(context.config, table))

        for layer in context.cached:
            layer.allocate(blocks, block_size, rotation)

    def encode(self, image: Image) -> Tensor:
        """The embeddings of its tokens, [rows * columns, width]. Only on the rank that `sees`."""
        return self._encoder(image)

    def forward(self) -> Rows:
        x = self._vocabulary.embed() if self._first else self._context.backend.receive()
        for block in self._blocks:
            x = block(x)
        if not self._last:
            self._context.backend.send(x)
        return x

    def logits(self, x: Rows) -> Rows:
        return self._vocabulary.logits(self._final_norm(x))
