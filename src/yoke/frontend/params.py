"""`SamplingParams`, and the checks on it that need no model."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

from yoke.errors import RequestError
from yoke.frontend import checks, limits
from yoke.frontend.structured import StructuredOutputsParams
from yoke.frontend.unsupported import refuse_unsupported

_LARGEST_BIAS = 100.0

_NUMBERS = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),  # it scales float32 logits both ways
}
_SWITCHES = ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens")


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # everything, once


@dataclass(kw_only=True)
class SamplingParams:
    """How to continue a prompt. Names and defaults follow vLLM; an invalid value raises `RequestError`."""

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are off
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16  # None is the rest of the context
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # no effect: text is the tokens' own bytes
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    truncate_prompt_tokens: int | None = None  # keep only the last so many; -1 is as many as fit
    structured_outputs: StructuredOutputsParams | None = None  # or a dict of its fields
    guided_decoding: StructuredOutputsParams | None = None  # its name in older vLLM
    extra_args: dict[str, Any] | None = None  # refused unless empty

    def __post_init__(self) -> None:
        refuse_unsupported(vars(self))
        for name, (low, high) in _NUMBERS.items():
            setattr(self, name, checks.number(name, getattr(self, name), low, high))
        for name in _SWITCHES:
            checks.boolean(name, getattr(self, name))
        for name in ("max_tokens", "logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), 0))
        self.n = checks.integer("n", self.n, 1, limits.MAX_CHOICES)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        self.seed = None if self.seed is None else checks.integer("seed", self.seed)
        self.logit_bias = None if self.logit_bias is None else _biases(self.logit_bias)
        self.stop = [] if self.stop is None else _stops(self.stop)
        if self.stop_token_ids is not None:
            self.stop_token_ids = checks.items("stop_token_ids", self.stop_token_ids, limits.MAX_STOP_TOKENS)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checks.items("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids cannot be an empty list.", "allowed_token_ids")
        if self.bad_words is not None:
            self.bad_words = _bad_words(self.bad_words)
        if (kept := self.truncate_prompt_tokens) is not None:
            self.truncate_prompt_tokens = checks.integer("truncate_prompt_tokens", kept, -1)
            if not kept:
                raise checks.invalid("truncate_prompt_tokens", "at least 1, or -1 for as many as fit", kept)
        if self.guided_decoding is not None:
            if self.structured_outputs is not None:
                raise RequestError("Give structured_outputs or guided_decoding, not both.", "guided_decoding")
            self.structured_outputs, self.guided_decoding = self.guided_decoding, None
        if self.structured_outputs is not None:
            self.structured_outputs = StructuredOutputsParams.read(self.structured_outputs)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise checks.invalid("output_kind", "a RequestOutputKind", self.output_kind)

        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise checks.invalid("max_tokens", "at least 1 unless the prompt is echoed or scored", 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.invalid("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.stop and not self.detokenize:
            raise RequestError("stop needs text to search, so detokenize must be true.", "stop")

    def clone(self) -> Self:
        """A copy that shares nothing, checked again in case a field was assigned to."""
        return replace(self)


def _stops(stop: object) -> list[str]:
    entries = [stop] if isinstance(stop, str) else checks.items("stop", stop, limits.MAX_STOPS)
    if "" in entries:
        raise RequestError("stop cannot hold an empty string.", "stop")
    return [checks.text("stop", entry, limits.MAX_STOP_LENGTH) for entry in entries]


def _bad_words(bad_words: object) -> list[str]:
    entries = checks.items("bad_words", bad_words, limits.MAX_BAD_WORDS)
    words = [checks.text("bad_words", entry, limits.MAX_BAD_WORD_LENGTH) for entry in entries]
    if not all(map(str.strip, words)):
        raise RequestError("bad_words cannot hold a blank string.", "bad_words")
    return words


def _biases(logit_bias: object) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping):
        raise checks.invalid("logit_bias", "a map from token ids to numbers", logit_bias)
    biases = {}
    for key, value in checks.items("logit_bias", logit_bias.items(), limits.MAX_LOGIT_BIASES):
        try:
            token = int(key) if isinstance(key, str) else checks.integer("logit_bias", key)
            bias = checks.number("logit_bias", value, -sys.float_info.max, sys.float_info.max)
        except ValueError:
            raise checks.invalid(
                "logit_bias", "a map from token ids to finite numbers", {key: value}
            ) from None
        biases[token] = min(max(bias, -_LARGEST_BIAS), _LARGEST_BIAS)
    return biases
