"""The embedding and the LM head, split by tokens. When they are tied, they share one matrix."""

from functools import cached_property

import torch

from yoke.backends.base import Rows, Vector
from yoke.layers.context import Context
from yoke.layers.linear import Axis, Linear, Projection


class Vocabulary:
    """Loads each end when it is first asked for, since a stage of a pipeline may need neither."""

    def __init__(
        self, context: Context, *, embedding: str, head: str, positions: str | None = None, scale: float = 1.0
    ) -> None:
        self._context, self._scale = context, scale
        self._embedding_name, self._head_name, self._positions_name = embedding, head, positions
        # Some writers keep a tied matrix under the head's name alone.
        checkpoint = context.checkpoint
        stored = f"{embedding}.weight" in checkpoint or checkpoint.quantized(embedding)
        if context.config.tied_embeddings and not stored and f"{head}.weight" in checkpoint:
            self._embedding_name = head

    def load_embedding(self) -> None:
        context, name = self._context, self._positions_name
        self._table = self._embedding.matrix
        self._positions: Vector | None = None
        if name:
            shape = (context.config.max_positions, context.config.width)
            self._positions = context.backend.vector(context.checkpoint.read(f"{name}.weight", shape))

    def load_head(self) -> None:
        self._head = self._embedding if self._is_tied() else self._load(self._head_name)

    def embed(self) -> Rows:
        return self._context.backend.embed(
            self._table, self._context.shard.vocab, self._positions, self._scale
        )

    def logits(self, x: Rows) -> Rows:
        return self._context.backend.logits(x, self._head.matrix)

    @cached_property
    def _embedding(self) -> Linear:
        return self._load(self._embedding_name)

    def _load(self, name: str) -> Linear:
        config = self._context.config
        tokens = Axis(config.vocab_size, self._context.shard.vocab)
        projection = Projection(name, table=name == self._embedding_name)
        return Linear(self._context, Axis.whole(config.width), [(projection, tokens)])

    def _is_tied(self) -> bool:
        """As in transformers, a stored head that differs from the embedding outranks the config."""
        config, checkpoint = self._context.config, self._context.checkpoint
        if self._head_name == self._embedding_name:
            return True
        if not config.tied_embeddings or checkpoint.quantized(self._head_name):
            return False
        if f"{self._head_name}.weight" not in checkpoint:
            return True
        if checkpoint.quantized(self._embedding_name):
            return False
        head, embedding = (
            checkpoint.read(f"{name}.weight", (config.vocab_size, config.width), self._context.shard.vocab)
            for name in (self._head_name, self._embedding_name)
        )
        return torch.equal(head, embedding)
