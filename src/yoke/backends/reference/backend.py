"""The operations of the `reference` back end."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from yoke.backends.base import Backend, HeadNorms, Heads, Later, Model, Routing
from yoke.backends.batch import Batch, Draws
from yoke.backends.collectives import Collectives
from yoke.backends.reference.sampling import draw, score
from yoke.backends.weights import Weight, dense
from yoke.model_config import Activation, ModelConfig
from yoke.sampling import Score
from yoke.shard import Place, Span

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Dense:
    weight: Tensor
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True)
class DenseExperts:
    routing: Routing
    matrices: list[tuple[Dense, Dense]]


class ReferenceBackend(Backend):
    description = "reference (PyTorch, float32)"
    kv_bytes = 4
    logit_rows = 128

    def __init__(self, model: ModelConfig, place: Place, collectives: Collectives) -> None:
        self._width, self._place, self._collectives = model.width, place, collectives
        self._operations = 0

    @property
    def progress(self) -> int:
        return self._operations

    def matrix(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Dense:
        return Dense(self.vector(dense(weight)), None if bias is None else self.vector(bias), gated)

    def experts(self, routing: Routing, weights: Iterable[tuple[Weight, Weight]]) -> DenseExperts:
        return DenseExperts(
            routing, [(self.matrix(up, gated=True), self.matrix(down)) for up, down in weights]
        )

    def vector(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True)

    def cache(self, heads: Heads, blocks: int, block_size: int) -> Tensor:
        return torch.empty(blocks * block_size, 2, len(heads.kv), heads.size)

    def embed(self, table: Dense, vocab: Span, positions: Tensor | None, scale: float = 1.0) -> Tensor:
        held = (self._tokens >= vocab.start) & (self._tokens < vocab.stop)
        x = torch.zeros(len(held), table.weight.shape[1])
        x[held] = scale * table.weight[self._tokens[held] - vocab.start]
        for start, features in self._batch.features:
            x[start : start + len(features)] = features
        x = self._sum(x)
        return x if positions is None else x + positions[self._positions]

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if bias is None:
            return functional.rms_norm(x, list(weight.shape), weight, eps)
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def linear(self, x: Tensor, matrix: Dense, activation: Activation | None = None) -> Tensor:
        self._operations += 1
        y = functional.linear(x, matrix.weight, matrix.bias)
        if activation is None:
            return y
        if matrix.gated:
            gates, values = y.tensor_split(2, dim=1)
            return _ACTIVATIONS[activation](gates) * values
        return _ACTIVATIONS[activation](y)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Dense) -> Tensor:
        return residual + self._sum(self.linear(x, matrix))

    def add_normed(self, residual: Tensor, x: Tensor, matrix: Dense, weight: Tensor, eps: float) -> Tensor:
        return residual + self.norm(self._sum(self.linear(x, matrix)), weight, None, eps)

    def add_experts(
        self, residual: Tensor, x: Tensor, router: Dense, experts: DenseExperts, activation: Activation
    ) -> Tensor:
        routing = experts.routing
        weights, choices = self.linear(x, router).softmax(dim=1).topk(routing.chosen)
        if routing.renormalize:
            weights /= weights.sum(dim=1, keepdim=True)
        own = torch.zeros_like(residual)
        for expert, (up, down) in zip(routing.held, experts.matrices, strict=True):
            tokens, places = torch.where(choices == expert)
            y = self.linear(self.linear(x[tokens], up, activation), down)
            own[tokens] += weights[tokens, places, None] * y
        return residual + self._sum(own)

    def attention(
        self,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor,
        rotation: Tensor | None,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        counts = [len(heads.queries), len(heads.kv), len(heads.kv)]
        q, k, v = qkv.view(len(qkv), sum(counts), heads.size).split(counts, dim=1)
        if norms:
            q, k = self.norm(q, norms.query, None, norms.eps), self.norm(k, norms.key, None, norms.eps)
        if rotation is not None:
            q, k = (_rotate(x, self._angles(rotation, heads.sections)) for x in (q, k))
        kv = torch.stack([k, v], dim=1)
        readers = torch.arange(heads.queries.start, heads.queries.stop) // heads.group - heads.kv.start
        outputs = []
        for tokens, slots in self._chunks:
            self._operations += 1
            positions = self._positions[tokens]
            cache[slots[positions]] = kv[tokens]
            keys, values = cache[slots][:, :, readers].permute(1, 2, 0, 3)  # each [heads, context, D]
            distances = positions[:, None] - torch.arange(len(slots))
            visible = (distances >= 0) & (distances < (heads.window or len(slots)))
            output = functional.scaled_dot_product_attention(
                q[tokens].transpose(0, 1), keys, values, visible, scale=heads.scale
            )
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def logits(self, x: Tensor, head: Dense) -> Tensor:
        sizes = [len(self._place.plan.shards[rank].vocab) for rank in self._place.stage]
        own = self.linear(x, head)
        shares = self._collectives.all_gather(functional.pad(own, (0, max(sizes) - own.shape[1])))
        return torch.cat([share[:, :size] for share, size in zip(shares, sizes, strict=True)], dim=1)

    def receive(self) -> Tensor:
        x = torch.empty(len(self._tokens), self._width)
        self._collectives.receive(x)
        return x

    def send(self, x: Tensor) -> None:
        self._collectives.send(x)

    def multiply(self, x: Tensor, matrix: Dense) -> Tensor:
        return self.linear(x, matrix)

    def capture(self, model: Model, batch: Batch) -> None:
        self._model, self._batch = model, batch

    def forward(self) -> None:
        batch = self._batch
        self._tokens = torch.from_numpy(batch.tokens[: batch.token_count[0]])
        self._positions = torch.from_numpy(batch.positions[: batch.token_count[0]])
        self._chunks = []  # each chunk's tokens, and the cache's slots for all of its context
        for index in range(batch.chunk_count[0]):
            start, stop = batch.starts[index : index + 2]
            block, offset = np.divmod(np.arange(batch.positions[stop - 1] + 1), batch.block_size)
            slots = batch.block_table[batch.rows[index], block] * batch.block_size + offset
            self._chunks.append((slice(start, stop), torch.from_numpy(slots)))
        self._residual = self._model.forward()

    def project(self, picks: Sequence[int]) -> None:
        self._logits: Tensor = self._model.logits(self._residual[list(picks)])

    def sample(self, draws: Draws) -> Later[list[int]]:
        tokens = self._drawn = np.empty(len(draws.settings), np.int64)
        if self._place.speaks:
            with np.errstate(over="ignore"):  # `uniform` wraps on purpose
                tokens[:] = [draw(*row, draws) for row in zip(self._logits, draws.settings, strict=True)]
        self._collectives.broadcast(torch.from_numpy(tokens))
        return tokens.tolist

    def score(self, rows: Sequence[int], tokens: Sequence[int] | None, top: int) -> Later[list[Score]]:
        scored = self._drawn[rows].clip(0).tolist() if tokens is None else tokens
        scores = [score(self._logits[row], token, top) for row, token in zip(rows, scored, strict=True)]
        return lambda: scores

    def _angles(self, rotation: Tensor, sections: tuple[int, ...]) -> Tensor:
        """Each token's cosines and sines, [T, D]."""
        if not sections:
            return rotation[self._positions]
        coordinates = torch.from_numpy(self._batch.coordinates[:, : len(self._tokens)])
        axes = torch.repeat_interleave(torch.tensor(sections))  # of each frequency
        return rotation.gather(0, coordinates[axes.repeat(2)].T)

    def _sum(self, own: Tensor) -> Tensor:
        self._collectives.all_reduce(own)
        return own


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].tensor_split(2, dim=-1)
    first, second = x.tensor_split(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
