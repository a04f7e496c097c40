"""The `cuda` back end. Its operations queue work on the card, and wait for nothing but a vision encoder.

A step that only decodes and checks drafts replays the CUDA graph of the next larger bucket. Other steps
are launched kernel by kernel, while the step before them runs.
"""

import bisect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from yoke.backends.base import Backend, Event, HeadNorms, Heads, Later, Model, Room, Routing
from yoke.backends.batch import DRAW, IMAGE, Batch, Draws
from yoke.backends.collectives import Collectives
from yoke.backends.cuda import product, rowwise, sampling
from yoke.backends.cuda.attention import Attention
from yoke.backends.cuda.card import Card
from yoke.backends.cuda.experts import Experts
from yoke.backends.cuda.inputs import Inputs, Shape
from yoke.backends.cuda.packing import Packed
from yoke.backends.weights import Quantized, Weight, dense
from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.model_config import Activation, ModelConfig, Vision
from yoke.sampling import Score
from yoke.shard import Place, Span

_GRAPH_BYTES = 8 << 20  # allowed for the driver's copy of each graph
_SPARE_BYTES = 256 << 20  # for kernels that load on first use, and for gaps in torch's pool
_SLICE_BYTES = 1 << 30  # for the slice of an image that the vision encoder is working on
_DRAFT_ROWS = 64  # graphs go up to at least this many tokens, so that a few requests' drafts fit


@dataclass(slots=True)
class Stream:
    """The residual stream is `values + addend`. The sum is left to the next norm, which reads it anyway."""

    values: Tensor
    addend: Tensor | None = None

    def settled(self) -> Tensor:
        if self.addend is not None:
            self.values += self.addend
            self.addend = None
        return self.values


@dataclass(frozen=True, slots=True)
class Matrix:
    weight: Tensor | Packed
    bias: Tensor | None
    gated: bool


class CudaBackend(Backend):
    kv_bytes = 2
    logit_rows = 256

    def __init__(
        self, config: EngineConfig, model: ModelConfig, place: Place, card: Card, collectives: Collectives
    ) -> None:
        if model.vocab_size > sampling.LARGEST_VOCAB:
            raise StartError(f"On a GPU, a vocabulary can have at most {sampling.LARGEST_VOCAB} tokens.")
        self._config, self._model_config = config, model
        self._place, self._card, self._collectives = place, card, collectives
        self.device, self.dtype = card.device, _choose_dtype(config, model, card)
        self._graphed = collectives.capturable and not config.enforce_eager
        # A launch that waits for the card would keep the result of the step before from the core.
        self.depth = 2 if collectives.capturable and card.overlaps else 1
        mode = "graphs" if self._graphed else "eager"
        self.description = f"cuda ({card.name}, {str(self.dtype).removeprefix('torch.')}, {mode})"
        heads = Heads(place.shard.heads, place.shard.kv_heads, model.heads // model.kv_heads, model.head_size)
        self._attention = Attention(card, heads)
        self._drawn = torch.zeros(config.max_num_seqs, dtype=torch.int64, device=card.device)  # by row
        self._milestones: deque[Event] = deque()
        self._passed = 0
        self._marks_layers = self._has_images = False

    @property
    def progress(self) -> int:
        self._card.enter_thread()
        while self._milestones and self._milestones[0].query():
            self._milestones.popleft()
            self._passed += 1
        return self._passed

    def matrix(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        kept: Tensor | Packed
        if isinstance(weight, Quantized) and all(weight.shape):
            kept = Packed(weight, 1, self.dtype, self.device)
            kept.put(0, weight)
        else:
            kept = self._keep(dense(weight), self.dtype)
        return Matrix(kept, None if bias is None else self._keep(bias, self.dtype), gated)

    def experts(self, routing: Routing, weights: Iterable[tuple[Weight, Weight]]) -> Experts:
        return Experts(routing, weights, self.dtype, self.device)

    def vector(self, values: Tensor) -> Tensor:
        return self._keep(values, torch.float32)

    def cache(self, heads: Heads, blocks: int, block_size: int) -> Tensor:
        return self._empty(2 * len(heads.kv), blocks * block_size, heads.size)

    def embed(self, table: Matrix, vocab: Span, positions: Tensor | None, scale: float = 1.0) -> Stream:
        tokens = self._tables.tokens
        x = rowwise.embed(table.weight, vocab.start, scale, tokens, self._drawn)
        for start, features in self._batch.features:
            x[start : start + len(features)] = features
        addend = None if positions is None else positions.index_select(0, tokens[:, 1]).to(x.dtype)
        self._collectives.all_reduce(x)
        self._wait_for_encoder()
        return Stream(x, addend)

    def norm(self, x: Stream, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        addend, x.addend = x.addend, None
        return rowwise.add_and_norm(x.values, addend, weight, bias, eps)

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        if isinstance(matrix.weight, Packed):
            y = product.multiply(x, matrix.weight, matrix.bias, self._card.processors)
        else:
            y = functional.linear(x, matrix.weight, matrix.bias)
        return rowwise.activate(y, activation, matrix.gated) if activation else y

    def add_linear(self, residual: Stream, x: Tensor, matrix: Matrix) -> Stream:
        return Stream(residual.settled(), self._sum(self.linear(x, matrix)))

    def add_normed(self, residual: Stream, x: Tensor, matrix: Matrix, weight: Tensor, eps: float) -> Stream:
        y = self._sum(self.linear(x, matrix))
        return Stream(residual.settled(), rowwise.add_and_norm(y, None, weight, None, eps))

    def add_experts(
        self, residual: Stream, x: Tensor, router: Matrix, experts: Experts, activation: Activation
    ) -> Stream:
        y = experts(x, self.linear(x, router), self._tables.tokens, activation)
        return Stream(residual.settled(), self._sum(y))

    def attention(
        self,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor,
        rotation: Tensor | None,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        if self._marks_layers:
            self.mark()
        return self._attention(qkv, heads, cache, rotation, norms, self._tables)

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        own, place = self.linear(x, head), self._place
        if len(place.stage) == 1:
            return own
        widths = [len(place.plan.shards[rank].vocab) for rank in place.stage]
        padded = self._empty(len(x), max(widths))
        padded[:, : own.shape[1]] = own
        shares = self._collectives.all_gather(padded)
        if not place.speaks:
            return own
        return torch.cat([share[:, :width] for share, width in zip(shares, widths, strict=True)], dim=1)

    def receive(self) -> Stream:
        x = self._empty(len(self._tables.tokens), self._model_config.width)
        self._collectives.receive(x)
        self._wait_for_encoder()
        return Stream(x)

    def send(self, x: Stream) -> None:
        self._collectives.send(x.settled())

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        self.mark()  # a large image must not look like a hang
        weight = matrix.weight
        if isinstance(weight, Packed):  # by one kernel at any size, so that no image needs another compiled
            return product.multiply_expanded(x.contiguous(), weight, matrix.bias)
        return functional.linear(x, weight, matrix.bias)

    def room(self, model: Model) -> Room:
        """The rehearsal also compiles every kernel that a step can launch."""
        config = self._config
        context = config.max_model_len or self._model_config.max_positions
        tokens = min(config.max_num_batched_tokens, self._card.largest_rehearsal)
        model.allocate(1, config.block_size, context)
        self._bind(
            model, Batch(tokens, config.max_num_seqs, -(-context // config.block_size), config.block_size)
        )
        vision = self._model_config.vision if self._place.rank == 0 else None
        kept = _SPARE_BYTES + (_encoder_bytes(config, vision, context) if vision else 0)
        if self._buckets:  # graphs keep their activations in a pool of their own
            pool, _ = self._card.measure(partial(self._run_padding, self._inputs.padded(self._buckets[-1])))
            kept += pool + len(self._buckets) * _GRAPH_BYTES
        _, (free, total) = self._card.measure(partial(self._rehearse, tokens))
        return Room(max(free - kept, 0), total)

    def capture(self, model: Model, batch: Batch) -> None:
        self._bind(model, batch)
        self._graphs: dict[int, Callable[[], Tensor]] = {}
        for bucket in reversed(self._buckets):  # the smaller ones then fit in the memory of the largest
            shape = self._inputs.padded(bucket)
            self._inputs.clear(shape)
            self._graphs[bucket] = self._card.capture(partial(self._run, shape))

    def forward(self) -> None:
        tokens = int(self._batch.token_count[0])
        # Only one rank has the features, but all have these tokens.
        self._has_images = bool(self._model_config.vision) and IMAGE in self._batch.tokens[:tokens]
        if self._fits_graph(tokens):
            bucket = self._buckets[bisect.bisect_left(self._buckets, tokens)]
            self._inputs.fill(self._inputs.padded(bucket))
            self._residual = self._graphs[bucket]()
        else:
            self._marks_layers = True  # a long prompt on a slow card must not look like a hang
            self._residual = self._run(self._inputs.fill(None))
            self._marks_layers = False

    def project(self, picks: Sequence[int]) -> None:
        picked = self._residual.index_select(0, self._indices(picks))
        self._logits: Tensor = self._model.logits(Stream(picked))

    def sample(self, draws: Draws) -> Later[list[int]]:
        settings, rows = sampling.upload_settings(self._card, draws)
        if self._place.speaks:
            self._tokens = sampling.draw(self._card, self._logits, settings, draws, self._drawn)
        else:
            self._tokens = settings.new_empty(len(settings))
        self._collectives.broadcast(self._tokens)
        # A row with a draft keeps any one of its draws, but no stand-in follows a draft.
        self._drawn.index_copy_(0, rows, self._tokens)
        return self._card.download(self._tokens).tolist

    def score(self, rows: Sequence[int], tokens: Sequence[int] | None, top: int) -> Later[list[Score]]:
        indices = self._indices(rows)
        scored = self._tokens.index_select(0, indices) if tokens is None else self._indices(tokens)
        logprobs, standings = map(self._card.download, sampling.score(self._logits, indices, scored, top))
        return lambda: [
            Score(logprob[0], standing[0], standing[1:], logprob[1:])
            for logprob, standing in zip(logprobs.tolist(), standings.tolist(), strict=True)
        ]

    def mark(self) -> Event:
        self._milestones.append(event := self._card.event())
        return event

    def _bind(self, model: Model, batch: Batch) -> None:
        self._model, self._batch = model, batch
        self._inputs = Inputs(self._card, batch, self._attention.tile_tokens, self._attention.pieces)
        largest = max(len(batch.rows), _DRAFT_ROWS if self._config.speculation else 0)
        self._buckets = buckets(min(len(batch.tokens), largest)) if self._graphed else []

    def _fits_graph(self, tokens: int) -> bool:
        """Every rank of every stage must answer alike, or their collectives would differ in size."""
        batch, config = self._batch, self._config
        if not self._buckets or tokens > self._buckets[-1] or self._has_images:
            return False
        chunks = int(batch.chunk_count[0])
        longest = 1 + config.speculation * config.num_speculative_tokens
        return tokens == chunks or bool(np.diff(batch.starts[: chunks + 1]).max() <= longest)

    def _wait_for_encoder(self) -> None:
        """A large image keeps the other ranks in their first collective for many seconds.

        If they queued more work meanwhile, the driver would block once its queue is full. torch holds the
        GIL while it records or queries an event, so their heartbeats would stop. This wait releases it.
        """
        if self._has_images and self._place.rank:
            self._card.event().synchronize()

    def _run(self, shape: Shape) -> Tensor:
        self._tables = self._inputs.tables(shape)
        stream: Stream = self._model.forward()
        return stream.settled()

    def _run_padding(self, shape: Shape) -> None:
        self._inputs.clear(shape)
        self._residual = self._run(shape)

    def _rehearse(self, largest: int) -> None:
        """Steps of nothing but padding, with every option that needs memory or a kernel.

        The largest runs twice, since a step's stream and logits live on while the next step runs.
        """
        for tokens in (largest, largest, *(rows for rows in product.TELLING_ROWS if rows < largest)):
            self._run_padding(
                self._inputs.padded(min(tokens, len(self._drawn)))._replace(tokens=tokens, long=1)
            )
            if self._place.after:
                continue
            picks = range(min(tokens, self.logit_rows))
            self.project(picks)
            one = np.zeros(1, np.int64)
            self.sample(Draws(np.zeros(len(picks), DRAW), one, np.zeros(1, np.float32), one))
            if self._place.speaks:
                self.score(picks, None, 1)

    def _sum(self, own: Tensor) -> Tensor:
        self._collectives.all_reduce(own)
        return own

    def _keep(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty(values.shape, dtype=dtype, device=self.device).copy_(values)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _indices(self, indices: Sequence[int]) -> Tensor:
        return self._card.upload(np.array(indices, np.int64))


def buckets(largest: int) -> list[int]:
    """The sizes of the graphs. Products cost little more for a few more rows, so the gaps may grow."""
    sizes = [1]
    while (size := sizes[-1]) < largest:
        gap = size if size < 8 else 8 if size < 64 else 16 if size < 256 else 64
        sizes.append(min(size + gap, largest))
    return sizes


def _encoder_bytes(config: EngineConfig, vision: Vision, context: int) -> int:
    """The largest image's stream in float32, its queries, keys, values and angles, and a step's features.

    Those are of whole images, and a step may hold the end of one and the start of another.
    """
    bounds = (config.mm_processor_kwargs.get("size") or {}) | config.mm_processor_kwargs
    pixels: int = bounds.get("max_pixels") or bounds.get("longest_edge") or vision.max_pixels
    patches = min(pixels // vision.patch_size**2, context * vision.merge_size**2)
    features = config.max_num_batched_tokens + 2 * patches // vision.merge_size**2
    return _SLICE_BYTES + 12 * patches * vision.width + 2 * features * vision.output_width


def _choose_dtype(config: EngineConfig, model: ModelConfig, card: Card) -> torch.dtype:
    if config.dtype == "bfloat16" and not card.has_bfloat16:
        raise StartError(f"{card.name} has no bfloat16. Use --dtype float16.")
    if card.has_bfloat16 and config.dtype in ("auto", "bfloat16"):
        return torch.bfloat16
    if model.overflows_float16:
        raise StartError("This model's activations overflow float16. Use --dtype bfloat16 or float32.")
    return torch.float16
