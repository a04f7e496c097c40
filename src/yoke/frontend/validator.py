"""The one gate to the core: a prompt and its parameters become a request that the core can trust."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from yoke.errors import RequestError
from yoke.frontend import checks, limits
from yoke.frontend.defaults import Defaults
from yoke.frontend.grammars import Grammars
from yoke.frontend.images.reader import ImageReader, Layout
from yoke.frontend.params import SamplingParams
from yoke.frontend.prompts import Parts, unwrap
from yoke.frontend.tokenizer import Tokenizer
from yoke.image import Image
from yoke.sampling import GREEDY_BELOW, Sampler

if TYPE_CHECKING:
    from llguidance import LLMatcher

_SETTLING_TOKENS = 256  # after so many, a text's tokens no longer depend on where it was cut


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt, to be continued `params.n` times."""

    text: str | None  # None if the prompt came as token ids, or was cut
    tokens: list[int]
    images: tuple[Image, ...]
    params: SamplingParams
    sampler: Sampler
    grammar: "LLMatcher | None"
    max_tokens: int
    eos_tokens: frozenset[int]
    kept_tokens: frozenset[int]  # special, but spelt in the reply even so
    priority: int
    cache_salt: str
    arrived: float  # by `time.monotonic`


@dataclass
class Validator:
    """Its calls block while they tokenize, compile a grammar or read images, but leave the GIL free."""

    tokenizer: Tokenizer
    defaults: Defaults
    vocab_size: int
    max_model_len: int
    max_logprobs: int
    images: ImageReader | None = None

    def __post_init__(self) -> None:
        self.grammars = Grammars(self.tokenizer, self.vocab_size, self.defaults.eos_tokens)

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
        markers: Collection[str] = (),
    ) -> list[Request]:
        """A request for each prompt. With no `params`, the checkpoint's defaults apply.

        With `reasoning_end`, structured output begins after free text that ends with that marker. The reply
        is inside that text from its first token, unless there is a `reasoning_start` for it to open it with.
        Special tokens in `markers` are never skipped, so that a parser of the reply can find them.
        """
        arrived = time.monotonic()
        if params is None:
            params = SamplingParams(**self.defaults.sampling)
        if not isinstance(params, SamplingParams):
            raise checks.invalid("sampling_params", "a SamplingParams", params)
        params = params.clone()
        shape = params.structured_outputs
        # Nothing but EOS can follow a complete grammar.
        eos_tokens = frozenset(() if params.ignore_eos and not shape else self.defaults.eos_tokens)
        sampler = self._sampler(params, eos_tokens)
        priority = checks.integer("priority", priority, -(2**63), 2**63 - 1)
        grammar = self.grammars.matcher(shape, reasoning_start, reasoning_end) if shape else None
        kept_tokens = self.tokenizer.special_in(markers)

        requests = []
        for prompt in prompts:
            parts = unwrap(prompt)
            salt = checks.text("cache_salt", parts.cache_salt or cache_salt, limits.MAX_SALT_LENGTH)
            text, tokens, images = self._read(parts, params, add_special_tokens)
            bounds = (self.max_model_len - len(tokens), params.max_tokens, self.defaults.max_tokens_cap)
            requests.append(
                Request(
                    text=text,
                    tokens=tokens,
                    images=images,
                    params=params,
                    sampler=sampler,
                    grammar=grammar,
                    max_tokens=min(bound for bound in bounds if bound is not None),
                    eos_tokens=eos_tokens,
                    kept_tokens=kept_tokens,
                    priority=priority,
                    cache_salt=salt,
                    arrived=arrived,
                )
            )
        return requests

    def tokenize(self, prompt: object, add_special_tokens: bool) -> list[int]:
        """The tokens that a prompt would have, whether or not they fit the context."""
        parts = unwrap(prompt)
        tokens = self._encode(parts.content, add_special_tokens)
        layout = self._lay_out(parts, tokens)
        return layout.expanded() if layout else tokens

    def _read(
        self, parts: Parts, params: SamplingParams, add_special_tokens: bool
    ) -> tuple[str | None, list[int], tuple[Image, ...]]:
        content, kept = parts.content, self._kept(params)
        longest = self.max_model_len - (params.max_tokens != 0)
        # Megabytes of text take seconds to tokenize, so its length alone shows what cannot be of use.
        if isinstance(content, str) and len(content) > 16 * longest:
            if kept and not parts.images:
                enough = (kept + _SETTLING_TOKENS) * self.tokenizer.longest_token
                content = content[-min(enough, self._longest_text) :]
            elif (least := len(content) // self.tokenizer.longest_token) > longest:
                raise self._too_long(f"at least {least}")
        tokens = self._encode(content, add_special_tokens)
        text = content if isinstance(content, str) else None
        if kept and len(tokens) > kept and not parts.images:
            text, tokens = None, tokens[-kept:]
        if not tokens:
            raise RequestError("The prompt is empty. It needs at least one token.", "prompt")
        if len(tokens) > longest:
            raise self._too_long(str(len(tokens)))
        tokens = checks.token_ids("prompt", tokens, self.vocab_size)

        layout = self._lay_out(parts, tokens)
        if not (layout and self.images):
            return text, tokens, ()
        if layout.length > longest:
            raise self._too_long(str(layout.length), f" Its images take {sum(layout.counts)} of them.")
        if kept and layout.length > kept:
            raise RequestError("A prompt with images cannot be truncated.", "truncate_prompt_tokens")
        return text, layout.expanded(), self.images.decode(layout)

    @property
    def _longest_text(self) -> int:
        return max(limits.MAX_TOKENIZED_LENGTH, 16 * self.max_model_len)

    def _encode(self, content: object, add_special_tokens: bool) -> list[int]:
        if isinstance(content, str):
            return self.tokenizer.encode(
                checks.text("prompt", content, self._longest_text), add_special_tokens
            )
        return checks.items("prompt", content)

    def _kept(self, params: SamplingParams) -> int | None:
        """How many of a prompt's last tokens remain, if it may be cut."""
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        room = self.max_model_len - (1 if params.max_tokens is None else params.max_tokens)
        if room < 1:
            raise RequestError(
                f"max_tokens leaves no room for a prompt in the context of {self.max_model_len} tokens.",
                "truncate_prompt_tokens",
            )
        return room

    def _lay_out(self, parts: Parts, tokens: list[int]) -> Layout | None:
        if self.images:
            return self.images.lay_out(tokens, parts.images, parts.image_options)
        if parts.images:
            raise RequestError("This model reads only text, but the prompt has images.", "multi_modal_data")
        return None

    def _too_long(self, count: str, detail: str = "") -> RequestError:
        # Clients recognize this error by the words "maximum context length".
        return RequestError(
            f"This model's maximum context length is {self.max_model_len} tokens, prompt and reply together, "
            f"but the prompt has {count} tokens.{detail}",
            "prompt",
        )

    def _sampler(self, params: SamplingParams, eos_tokens: frozenset[int]) -> Sampler:
        vocab_size = self.vocab_size
        checks.token_ids("logit_bias", list(params.logit_bias or ()), vocab_size)
        stop_tokens = frozenset(checks.token_ids("stop_token_ids", params.stop_token_ids or [], vocab_size))
        stop_tokens |= {token for token in eos_tokens if 0 <= token < vocab_size}
        allowed = None
        if params.allowed_token_ids:
            allowed = frozenset(checks.token_ids("allowed_token_ids", params.allowed_token_ids, vocab_size))
        bad_words = self._bad_words(params.bad_words) if params.bad_words else ()
        if allowed:
            allowed -= {word[0] for word in bad_words if len(word) == 1}
            if not allowed:
                raise RequestError("bad_words bans every one of allowed_token_ids.", "bad_words")
        if params.min_tokens and (allowed <= stop_tokens if allowed else len(stop_tokens) == vocab_size):
            raise RequestError("min_tokens cannot be reached when every token is a stop.", "stop_token_ids")
        # The best token alone always has this much probability, and a tinier top_p is 0 in float32.
        best_only = params.top_p <= 1 / vocab_size
        return Sampler(
            allowed_tokens=allowed,
            bad_words=bad_words,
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

    def _bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Each word's usual tokens, at the start of a text and after a space."""
        spellings = {
            tuple(self.tokenizer.encode(space + word.lstrip(), add_special_tokens=False))
            for word in words
            for space in ("", " ")
        }
        return tuple(sorted(tokens for tokens in spellings if tokens and max(tokens) < self.vocab_size))

    def _alternatives(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        if count > self.max_logprobs:
            raise checks.invalid(name, f"at most {self.max_logprobs} (see --max-logprobs)", count)
        return min(count, self.vocab_size)
