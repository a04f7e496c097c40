"""All that passes between the front end and the core. A request here is one sequence."""

from typing import TYPE_CHECKING, Literal

import msgspec

from yoke.image import Image
from yoke.sampling import Sampler, Score
from yoke.shard import Shard

if TYPE_CHECKING:
    from llguidance import LLMatcher

Finish = Literal["stop", "length", "error"]
Health = Literal["starting", "ready", "recovering", "failed", "closed"]


class Add(msgspec.Struct):
    """Start a request. The prompt is not empty, and with `max_tokens` it fits `max_model_len`."""

    request_id: int  # never reused
    prompt: list[int]
    max_tokens: int  # 0 only reads the prompt, for its logprobs
    sampler: Sampler
    priority: int = 0  # lower goes first
    cache_salt: str = ""  # requests share cached prefixes only within one salt
    # At its start, and only ever copied. It covers the model's whole vocabulary, and ends by allowing only
    # its EOS tokens, so those are among the sampler's stop tokens.
    grammar: "LLMatcher | None" = None
    images: tuple[Image, ...] = ()  # in the order of their places in the prompt


class Abort(msgspec.Struct):
    """Drop a request and free its KV. Updates already on their way still arrive; none ends it."""

    request_id: int


class Update(msgspec.Struct, gc=False):
    """What a step added to a request."""

    request_id: int
    tokens: list[int]  # zero or more; after "stop", the last is the stop token
    scores: list[Score] | None = None  # one for each token, if asked for
    prompt_scores: list[Score] | None = None  # in the first update: every prompt token but the first
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    finish: Finish | None = None  # set in the last update
    error: str | None = None  # the cause, when `finish` is "error"
    queued: float | None = None  # in the first update: seconds that it waited for its first admission
    invalid: bool = False  # the error comes of the request's own settings, so trying again is of no use


class Capacity(msgspec.Struct, frozen=True):
    """What the engine can hold, known once the weights are loaded."""

    max_model_len: int
    blocks: int
    block_size: int


class Counters(msgspec.Struct):
    """Totals since the engine started."""

    preemptions: int = 0
    prefix_queries: int = 0  # prompt tokens looked up in the prefix cache, at first admissions
    prefix_hits: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    restarts: int = 0
    step_tokens: int = 0
    # Entry i counts the steps of at most 2**i tokens that no earlier entry counts.
    step_sizes: list[int] = msgspec.field(default_factory=lambda: [0] * 32)


class Rank(msgspec.Struct, frozen=True):
    """A worker of the last start that succeeded."""

    rank: int
    node: int
    device: str  # "cpu", or "cuda:N" among its node's cards
    shard: Shard
    pid: int
    backend: str
    health: Health = "ready"  # in a recovery, "failed" for the one that is known to have caused it


class Snapshot(msgspec.Struct, frozen=True):
    """The engine at about one moment. While it starts, there are no blocks and no ranks."""

    running: int
    waiting: int
    blocks_used: int
    blocks: int
    counters: Counters
    ranks: list[Rank]
