"""How a token is chosen from logits, and what is reported about it."""

import msgspec

GREEDY_BELOW = 1e-5  # a lower temperature is greedy, as in vLLM; dividing by it could overflow


class Sampler(msgspec.Struct, frozen=True, omit_defaults=True):
    """Validated settings of one sequence, applied in the order of the fields.

    Every token id is inside the model's vocabulary and every number is finite.
    """

    allowed_tokens: frozenset[int] | None = None  # None allows all
    # A word's last token cannot be drawn where the output ends with the rest of it. None is empty.
    bad_words: tuple[tuple[int, ...], ...] = ()
    logit_bias: dict[int, float] = {}
    # Stop tokens end the sequence. They cannot be drawn until it has `min_tokens` tokens.
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0
    repetition_penalty: float = 1.0  # over the prompt and the output
    frequency_penalty: float = 0.0  # over the output
    presence_penalty: float = 0.0
    temperature: float = 1.0  # 0 is greedy
    min_p: float = 0.0
    top_k: int = 0  # 0 is off; never more than the vocabulary
    top_p: float = 1.0
    # A draw is a function of (seed, choice, position). The core seeds sequences that bring none.
    seed: int | None = None  # in [0, 2**64)
    choice: int = 0
    # How many of the likeliest tokens to report at each position: at most all. None reports nothing.
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class Score(msgspec.Struct, array_like=True, gc=False):
    """A token's standing in the raw logits of its position, and the likeliest tokens there, best first."""

    logprob: float
    rank: int  # 1 is the likeliest
    top_tokens: list[int]
    top_logprobs: list[float]
