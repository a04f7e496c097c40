"""The one gate to the core: a prompt and its parameters become a request that the core can trust."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from yoke.errors import RequestError
from yoke.frontend import checks, limits
from yoke.frontend.defaults import Defaults
from yoke.frontend.params import SamplingParams
from yoke.frontend.prompts import unwrap
from yoke.frontend.tokenizer import Tokenizer
from yoke.sampling import GREEDY_BELOW, Sampler


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt, to be continued `params.n` times."""

    text: str | None  # None if the prompt came as token ids
    tokens: list[int]
    params: SamplingParams
    sampler: Sampler
    max_tokens: int
    eos_tokens: frozenset[int]
    priority: int
    cache_salt: str
    arrived: float  # by `time.monotonic`


@dataclass(frozen=True)
class Validator:
    tokenizer: Tokenizer
    defaults: Defaults
    vocab_size: int
    max_model_len: int
    max_logprobs: int

    def requests(
        self,
        prompts: Sequence[object],
        params: SamplingParams | None,
        *,
        priority: object = 0,
        cache_salt: object = "",
        add_special_tokens: bool = True,
        reasoning_start: str | None = None,
        reasoning_end: str | None = None,
    ) -> list[Request]:
        """A request for each prompt. With no `params`, the checkpoint's defaults apply.

        With `reasoning_end`, structured output begins after free text that ends with that marker. The reply
        is inside that text from its first token, unless there is a `reasoning_start` for it to open it with.
        """
        arrived = time.monotonic()
        if params is None:
            params = SamplingParams(**self.defaults.sampling)
        if not isinstance(params, SamplingParams):
            raise checks.invalid("sampling_params", "a SamplingParams", params)
        params = params.clone()
        eos_tokens = frozenset(() if params.ignore_eos else self.defaults.eos_tokens)
        sampler = self._sampler(params, eos_tokens)
        priority = checks.integer("priority", priority, -(2**63), 2**63 - 1)
        longest_prompt = self.max_model_len - (params.max_tokens != 0)

        requests = []
        for prompt in prompts:
            content, salt = unwrap(prompt, cache_salt)
            tokens = self._tokens(content, longest_prompt, add_special_tokens)
            bounds = (self.max_model_len - len(tokens), params.max_tokens, self.defaults.max_tokens_cap)
            requests.append(
                Request(
                    text=content if isinstance(content, str) else None,
                    tokens=tokens,
                    params=params,
                    sampler=sampler,
                    max_tokens=min(bound for bound in bounds if bound is not None),
                    eos_tokens=eos_tokens,
                    priority=priority,
                    cache_salt=checks.text("cache_salt", salt, limits.MAX_SALT_LENGTH),
                    arrived=arrived,
                )
            )
        return requests

    def _tokens(self, prompt: object, longest: int, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            # Megabytes of text take seconds to tokenize, so what cannot fit is refused by its length.
            if (
                len(prompt) > 16 * longest
                and (least := len(prompt) // self.tokenizer.longest_token) > longest
            ):
                raise self._too_long(f"at least {least}")
            tokens = self.tokenizer.encode(checks.text("prompt", prompt), add_special_tokens)
        else:
            tokens = checks.items("prompt", prompt)
        if not tokens:
            raise RequestError("The prompt is empty. It needs at least one token.", "prompt")
        if len(tokens) > longest:
            raise self._too_long(str(len(tokens)))
        return checks.token_ids("prompt", tokens, self.vocab_size)

    def _too_long(self, count: str) -> RequestError:
        # Clients recognize this error by the words "maximum context length".
        return RequestError(
            f"This model's maximum context length is {self.max_model_len} tokens, prompt and reply together, "
            f"but the prompt has {count} tokens.",
            "prompt",
        )

    def _sampler(self, params: SamplingParams, eos_tokens: frozenset[int]) -> Sampler:
        vocab_size = self.vocab_size
        checks.token_ids("logit_bias", list(params.logit_bias or ()), vocab_size)
        stop_tokens = frozenset(checks.token_ids("stop_token_ids", params.stop_token_ids or [], vocab_size))
        stop_tokens |= {token for token in eos_tokens if 0 <= token < vocab_size}
        if params.min_tokens and len(stop_tokens) == vocab_size:
            raise RequestError("min_tokens cannot be reached when every token is a stop.", "stop_token_ids")
        # The best token alone always has this much probability, and a tinier top_p is 0 in float32.
        best_only = params.top_p <= 1 / vocab_size
        return Sampler(
            logit_bias=params.logit_bias or {},
            stop_tokens=stop_tokens,
            min_tokens=min(params.min_tokens, self.max_model_len),
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            temperature=0.0 if best_only or params.temperature < GREEDY_BELOW else params.temperature,
            min_p=params.min_p,
            top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
            top_p=1.0 if best_only else params.top_p,
            seed=None if params.seed is None else params.seed % 2**64,
            logprobs=self._alternatives("logprobs", params.logprobs),
            prompt_logprobs=self._alternatives("prompt_logprobs", params.prompt_logprobs),
        )

    def _alternatives(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        if count > self.max_logprobs:
            raise checks.invalid(name, f"at most {self.max_logprobs} (see --max-logprobs)", count)
        return min(count, self.vocab_size)
