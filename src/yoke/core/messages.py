"""All that passes between the front end and the core. A request here is one sequence."""

from typing import Literal

import msgspec

from yoke.sampling import Sampler, Score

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


class Capacity(msgspec.Struct, frozen=True):
    """What the engine can hold, known once the weights are loaded."""

    max_model_len: int
    blocks: int
    block_size: int
