"""The operations that a model is written against, and what a back end does with the model.

Shapes: T tokens in the step, W the model's width, V the vocabulary, D the head size.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from yoke.backends.batch import Batch, Draws
from yoke.backends.weights import Weight
from yoke.model_config import Activation
from yoke.resources import free_memory
from yoke.sampling import Score
from yoke.shard import Span

# These are the back end's own types. A model only passes them from one operation to the next.
Rows = Any  # a value for each token
Matrix = Any
Vector = Any
Cache = Any
Experts = Any

Value = TypeVar("Value")
Later = Callable[[], Value]  # to be called once the event of a later `mark` has happened


class Event(Protocol):
    def query(self) -> bool:
        """Whether it has happened."""

    def synchronize(self) -> None:
        """Wait until it has."""


class _Past:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Room(NamedTuple):
    free_bytes: int  # for the cache
    total_bytes: int  # of the card; 0 for a host's memory


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads in a layer, which also declare the cache that the layer needs."""

    queries: Span
    kv: Span
    group: int  # query heads to a KV head in the whole model: query head h reads KV head h // group
    size: int
    window: int | None = None  # most positions that a token sees, its own among them
    scale: float | None = None  # of the scores; None is size ** -0.5
    # M-RoPE: how many of RoPE's D / 2 frequencies, in order, turn by each of `Batch.coordinates`.
    sections: tuple[int, ...] = ()


@dataclass(frozen=True)
class HeadNorms:
    """An RMS norm of each query head and each key head, before RoPE. The weights are [D]."""

    query: Vector
    key: Vector
    eps: float


@dataclass(frozen=True)
class Routing:
    """A token goes to the `chosen` experts with the highest softmax of the router's logits."""

    experts: int  # in the whole model
    held: Span  # may be empty
    chosen: int
    renormalize: bool  # the chosen experts' weights sum to one


class Model(Protocol):
    def allocate(self, blocks: int, block_size: int, max_model_len: int) -> None:
        """Take a new cache, in place of any other."""

    def forward(self) -> Rows:
        """The residual stream after this rank's last layer, [T, W]."""

    def logits(self, x: Rows) -> Rows:
        """The logits of rows of the residual stream. Only in the last stage."""


class Backend(ABC):
    """One rank's device. The ranks of a stage make the same calls in the same order, and all hold the
    whole residual stream: an operation that writes to it sums their parts.
    """

    description: str
    kv_bytes: int  # of one number in the cache
    logit_rows: int  # most rows in one call of `project`
    depth = 1  # most steps that may be launched and not finished

    @property
    @abstractmethod
    def progress(self) -> int:
        """Changes often while a step advances. It is read from another thread."""

    # Weights. The tensors may be views of a mapped file, so a back end copies what it keeps.

    @abstractmethod
    def matrix(self, weight: Weight, bias: torch.Tensor | None = None, *, gated: bool = False) -> Matrix:
        """`weight` is [outputs, inputs]. If `gated`, its first half is the gates of its second half."""

    @abstractmethod
    def experts(self, routing: Routing, weights: Iterable[tuple[Weight, Weight]]) -> Experts:
        """For each held expert, a gated matrix and the one that follows it. They are read one at a time.

        All the first matrices have one shape and format, and so have all the second.
        """

    @abstractmethod
    def vector(self, values: torch.Tensor) -> Vector:
        """A norm's weights, or a table that has a row for each position."""

    @abstractmethod
    def cache(self, heads: Heads, blocks: int, block_size: int) -> Cache: ...

    # Operations. Each works on the tokens of the current batch.

    @abstractmethod
    def embed(self, table: Matrix, vocab: Span, positions: Vector | None, scale: float = 1.0) -> Rows:
        """Start the residual stream: `scale` times a token's row, plus its row of `positions` if given.

        `table` has the rows of `vocab`, in any format. An IMAGE token takes its row of `Batch.features`.
        """

    @abstractmethod
    def norm(self, x: Rows, weight: Vector, bias: Vector | None, eps: float) -> Rows:
        """Layer norm if there is a bias, and RMS norm otherwise."""

    @abstractmethod
    def linear(self, x: Rows, matrix: Matrix, activation: Activation | None = None) -> Rows:
        """For a gated matrix, activation(gates) * values."""

    @abstractmethod
    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix) -> Rows:
        """The residual stream plus the product. The old stream must not be used again."""

    @abstractmethod
    def add_normed(self, residual: Rows, x: Rows, matrix: Matrix, weight: Vector, eps: float) -> Rows:
        """As `add_linear`, with an RMS norm of the product, once the ranks have summed it."""

    @abstractmethod
    def add_experts(
        self, residual: Rows, x: Rows, router: Matrix, experts: Experts, activation: Activation
    ) -> Rows:
        """As `add_linear`, of the weighted sum of each token's experts. `router` is whole on every rank."""

    @abstractmethod
    def attention(
        self, qkv: Rows, heads: Heads, cache: Cache, rotation: Vector | None, norms: HeadNorms | None = None
    ) -> Rows:
        """Store the keys and values, and attend causally.

        `qkv` is [T, (queries + 2 kv) D]. `rotation` is RoPE's [positions, D]: cosines, then sines.
        """

    @abstractmethod
    def logits(self, x: Rows, head: Matrix) -> Rows:
        """`head` has this rank's share of the vocabulary. The stage's first rank gets all the shares."""

    @abstractmethod
    def receive(self) -> Rows:
        """The residual stream, from the stage before."""

    @abstractmethod
    def send(self, x: Rows) -> None:
        """Pass the residual stream to the stage after."""

    # Outside a step, for the vision encoder, which is plain PyTorch around its products.

    device = torch.device("cpu")
    dtype = torch.float32  # of the tensors that `multiply` takes and returns

    @abstractmethod
    def multiply(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        """x [rows, inputs] times a matrix that is not gated, at once and on this rank alone."""

    # Running.

    def room(self, model: Model) -> Room:
        """What the weights and a step leave free. All ranks ask together, before `capture`."""
        return Room(free_memory(), 0)

    @abstractmethod
    def capture(self, model: Model, batch: Batch) -> None:
        """Get ready to run `model` on whatever `batch` holds at the time."""

    @abstractmethod
    def forward(self) -> None: ...

    @abstractmethod
    def project(self, picks: Sequence[int]) -> None:
        """Compute the logits of these tokens of the batch, for `sample` and `score`."""

    @abstractmethod
    def sample(self, draws: Draws) -> Later[list[int]]:
        """A token for each row of logits, or NOT_FINITE. The first rank draws, and tells the others."""

    @abstractmethod
    def score(self, rows: Sequence[int], tokens: Sequence[int] | None, top: int) -> Later[list[Score]]:
        """Each token's standing in its row of logits, with the `top` likeliest. Only in the first rank.

        With no `tokens`, those that `sample` has just drawn from these rows.
        """

    def mark(self) -> Event:
        """It happens when all that was asked for so far is done."""
        return _Past()
