"""The `cpu` back end. Its operations compute nothing: they record kernel calls, which each step replays."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from yoke.backends.base import Backend, HeadNorms, Heads, Later, Model, Routing
from yoke.backends.batch import Batch, Draws, Indices
from yoke.backends.cpu import attention, product, rowwise, sampling
from yoke.backends.cpu.arena import Arena, round_up
from yoke.backends.cpu.experts import PackedExperts
from yoke.backends.cpu.isa import ISA
from yoke.backends.cpu.matrix import PackedMatrix
from yoke.backends.cpu.peers import Peers
from yoke.backends.cpu.rowwise import Table
from yoke.backends.cpu.simd import ACTIVATION, LANES, PANEL
from yoke.backends.cpu.tape import Buffer, Tape
from yoke.backends.cpu.team import Team
from yoke.backends.cpu.trial import Trial
from yoke.backends.network import Network
from yoke.backends.weights import Weight
from yoke.model_config import Activation, ModelConfig
from yoke.sampling import Score
from yoke.shard import Place, Span

_ENDINGS = {None: product.STORE, "silu": product.SILU, "gelu_tanh": product.GELU_TANH}


class CpuBackend(Backend):
    kv_bytes = 2
    logit_rows = 96

    def __init__(self, model: ModelConfig, place: Place, threads: int, memory: int, network: Network) -> None:
        """`memory` is a descriptor of the memory that this host's ranks share."""
        self.description = f"cpu ({ISA.name}, {threads} thread{'s' * (threads > 1)})"
        self._width, self._vocab = model.width, model.vocab_size
        self._place, self._network = place, network
        self._group = model.heads // model.kv_heads
        self._arena = Arena()
        scratch = max(
            product.SCRATCH_FLOATS,
            attention.scratch_floats(self._group, model.head_size),
            sampling.scratch_floats(model.vocab_size),
        )
        self._team = Team(threads, scratch, self._arena)
        # Shared memory seldom gets huge pages, so a rank that has its host to itself does without.
        alone = len(place.plan.ranks_on(place.plan.nodes[place.rank])) == 1
        self._common = self._arena if alone else Arena(memory)

    @property
    def progress(self) -> int:
        return self._team.progress

    def trial(self, rows: int, width: int) -> Trial:
        return Trial(self._place, rows, width, self._common, self._team, self._network)

    def matrix(
        self, weight: Weight, bias: torch.Tensor | None = None, *, gated: bool = False
    ) -> PackedMatrix:
        return PackedMatrix(weight, bias, 1 + gated, self._arena, self._team)

    def experts(self, routing: Routing, weights: Iterable[tuple[Weight, Weight]]) -> PackedExperts:
        return PackedExperts(routing, weights, self._arena, self._team)

    def vector(self, values: torch.Tensor) -> Table:
        *rows, width = values.shape
        padded = self._arena.zeros((*rows, round_up(width, LANES)), np.float32)
        torch.from_numpy(padded)[..., :width] = values
        return padded

    def cache(self, heads: Heads, blocks: int, block_size: int) -> NDArray[np.uint32]:
        return self._arena.zeros((blocks, len(heads.kv), block_size * heads.size), np.uint32)

    def embed(self, table: PackedMatrix, vocab: Span, positions: Table | None, scale: float = 1.0) -> Buffer:
        batch = self._batch
        x = self._new_stream()
        with self._peers.summing(self._tape, x, add=False) as part:
            table.look_up(self._tape, batch.tokens, vocab.start, scale, self._features, part)
        if positions is not None:
            rowwise.gather(self._tape, positions, batch.positions, x, add=True)
        return x

    def norm(self, x: Buffer, weight: Table, bias: Table | None, eps: float) -> Buffer:
        y = self._tape.like(x, x.width, ACTIVATION)
        rowwise.normalize(self._tape, x, weight, bias, eps, y)
        return y

    def linear(self, x: Buffer, matrix: PackedMatrix, activation: Activation | None = None) -> Buffer:
        y = self._tape.like(x, matrix.outputs, ACTIVATION if activation else np.float32)
        matrix.multiply(self._tape, x, y, _ENDINGS[activation])
        return y

    def add_linear(self, residual: Buffer, x: Buffer, matrix: PackedMatrix) -> Buffer:
        residual, x = self._narrow(residual, x)
        with self._peers.summing(self._tape, residual, add=True) as part:
            matrix.multiply(self._tape, x, part, product.ADD if part is residual else product.STORE)
        return residual

    def add_normed(
        self, residual: Buffer, x: Buffer, matrix: PackedMatrix, weight: Table, eps: float
    ) -> Buffer:
        residual, x = self._narrow(residual, x)
        y = self._tape.like(residual, residual.width, np.float32)
        with self._peers.summing(self._tape, y, add=False) as part:
            matrix.multiply(self._tape, x, part, product.STORE)
        rowwise.normalize(self._tape, y, weight, None, eps, residual, add=True)
        return residual

    def add_experts(
        self,
        residual: Buffer,
        x: Buffer,
        router: PackedMatrix,
        experts: PackedExperts,
        activation: Activation,
    ) -> Buffer:
        with self._peers.summing(self._tape, residual, add=True) as part:
            experts.mix(
                self._tape, x, self.linear(x, router), _ENDINGS[activation], part, add=part is residual
            )
        return residual

    def attention(
        self,
        qkv: Buffer,
        heads: Heads,
        cache: NDArray[np.uint32],
        rotation: Table | None,
        norms: HeadNorms | None = None,
    ) -> Buffer:
        assert heads.group == self._group
        self._layers_left -= 1
        return attention.attend(self._tape, self._batch, self._tasks, qkv, heads, cache, rotation, norms)

    def logits(self, x: Buffer, head: PackedMatrix) -> Buffer:
        with self._peers.gathering(self._tape, x.count) as share:
            head.multiply(self._tape, x, share, product.STORE)
        return Buffer(self._peers.logits, self._vocab, x.count)

    def receive(self) -> Buffer:
        x = self._new_stream()
        self._tape.interlude(lambda: self._peers.receive(x))
        return x

    def send(self, x: Buffer) -> None:
        if self._place.speaks:
            self._tape.interlude(lambda: self._peers.send(x))

    def multiply(self, x: torch.Tensor, matrix: PackedMatrix) -> torch.Tensor:
        count, tape = np.array([len(x)]), Tape(Arena())
        left = (
            torch.nn.functional.pad(x, (0, -matrix.inputs % LANES))
            if matrix.inputs % LANES
            else x.contiguous()
        )
        left = left.bfloat16().view(torch.uint16) if ISA.bf16_dot else left
        y = torch.empty(len(x), round_up(matrix.outputs, PANEL))
        matrix.multiply(
            tape,
            Buffer(left.numpy(), x.shape[1], count),
            Buffer(y.numpy(), matrix.outputs, count),
            product.STORE,
        )
        self._team.replay(tape)
        return y[:, : matrix.outputs].contiguous()

    def capture(self, model: Model, batch: Batch) -> None:
        self._batch = batch
        stream, logits = (len(batch.tokens), self._width), (self.logit_rows, self._vocab)
        self._peers = Peers(self._place, stream, logits, self._common, self._team, self._network)
        self._body = self._tape = Tape(self._arena)
        self._tasks = attention.Tasks(self._tape, batch, self._group)
        self._features = self._new_stream()
        self._picks: Indices = np.zeros(self.logit_rows, np.int64)
        self._layers_left = len(self._place.shard.layers)
        residual = model.forward()
        if self._place.after:
            self._peers.meet(self._body)
        else:
            self._logits: Buffer = model.logits(residual)
            self._head = self._tape

    def forward(self) -> None:
        for start, features in self._batch.features:
            self._features.array[start : start + len(features), : self._width] = features
        self._team.replay(self._body)

    def project(self, picks: Sequence[int]) -> None:
        self._picks[: len(picks)] = picks
        self._logits.count[0] = len(picks)
        self._team.replay(self._head)

    def sample(self, draws: Draws) -> Later[list[int]]:
        tokens = np.empty(len(draws.settings), np.int64)
        if self._place.speaks:
            tokens = sampling.draw_tokens(self._team, self._logits, draws)
        self._drawn = self._peers.share(tokens)
        return self._drawn.tolist

    def score(self, rows: Sequence[int], tokens: Sequence[int] | None, top: int) -> Later[list[Score]]:
        scored = self._drawn[rows] if tokens is None else tokens
        scores = sampling.score_tokens(self._team, self._logits, rows, scored, top)
        return lambda: scores

    def _narrow(self, residual: Buffer, x: Buffer) -> tuple[Buffer, Buffer]:
        """After the model's last attention, only rows whose logits are read matter.

        So the body's tape ends there, and the rest is recorded on the head's, which `project` replays.
        """
        if self._layers_left or self._place.after or self._tape is not self._body:
            return residual, x
        self._peers.meet(self._body)
        self._tape, count = Tape(self._arena), np.zeros(1, np.int64)

        def picked(whole: Buffer) -> Buffer:
            rows = self._tape.buffer(
                min(self.logit_rows, len(x.array)), whole.width, whole.array.dtype, count
            )
            rowwise.gather(self._tape, whole.array, self._picks, rows)
            return rows

        return picked(residual), picked(x)

    def _new_stream(self) -> Buffer:
        return self._tape.buffer(len(self._batch.tokens), self._width, np.float32, self._batch.token_count)
