"""POST /v1/completions."""

from itertools import accumulate
from typing import Any

from yoke.errors import RequestError
from yoke.frontend import checks, limits
from yoke.frontend.choice import Delta
from yoke.frontend.frontend import Frontend
from yoke.frontend.generation import Generation
from yoke.frontend.outputs import LOWEST_LOGPROB, prompt_logprobs
from yoke.frontend.prompts import split_prompts
from yoke.sampling import Score
from yoke.server.body import CommonOptions, read_options, read_params
from yoke.server.choices import ChoicesReply
from yoke.server.reply import Json

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionOptions(CommonOptions, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False
    add_special_tokens: bool = True


class CompletionReply(ChoicesReply):
    OPTIONS = CompletionOptions
    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, frontend: Frontend, body: Json, model: str) -> None:
        options = read_options(body, CompletionOptions)
        prompts = checks.items("prompt", split_prompts(options.prompt), limits.MAX_PROMPTS)
        if not prompts:
            raise RequestError("prompt cannot be an empty list.", "prompt")
        if any(isinstance(prompt, dict) and prompt.get("multi_modal_data") for prompt in prompts):
            raise RequestError("A completion takes no multi_modal_data. Send images in a chat.", "prompt")
        defaults = frontend.defaults.sampling
        if options.echo and ("logprobs" in body or body.get("max_tokens") == 0):
            defaults = defaults | {"prompt_logprobs": body.get("logprobs", 0)}
        requests = frontend.validator.requests(
            prompts,
            read_params(body, defaults),
            priority=options.priority,
            cache_salt=options.cache_salt,
            add_special_tokens=options.add_special_tokens,
        )
        super().__init__(requests, options, model, frontend.tokenizer)
        self._shows_prompt_logprobs = "prompt_logprobs" in body
        if options.echo or options.return_token_ids or self._shows_prompt_logprobs:
            self._limit_echo(copies=self._params.n)
        self._echoes = [each.text or self._tokenizer.decode(each.tokens) for each in requests if options.echo]
        self._offsets: dict[int, int] = {}  # where each choice's next token starts in its text

    def _choice(self, generation: Generation, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.index,
            "text": delta.text,
            "logprobs": None if self._params.logprobs is None else self._logprobs(generation, delta),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._options.return_token_ids:
            choice["token_ids"] = delta.tokens
        if delta.first:
            if self._echoes:
                choice["text"] = self._echoes[delta.prompt_index] + delta.text
            if self._options.return_token_ids:
                choice["prompt_token_ids"] = self.requests[delta.prompt_index].tokens
            if self._shows_prompt_logprobs:
                choice["prompt_logprobs"] = prompt_logprobs(generation, delta.prompt_index, self._tokenizer)
        return choice

    def _logprobs(self, generation: Generation, delta: Delta) -> Json:
        tokens: list[int] = []
        scores: list[Score | None] = []
        offsets: list[int] = []
        end = self._offsets.get(delta.index, 0)
        if delta.first and self._echoes:
            tokens += self.requests[delta.prompt_index].tokens
            scores += [None, *generation.prompt_scores[delta.prompt_index]]
            *starts, spelt = self._starts(tokens, 0, skip_special_tokens=False)
            end = len(self._echoes[delta.prompt_index])
            # The tokenizer may have put a BOS or a space in front, which the text lacks.
            offsets += [max(0, start - (spelt - end)) for start in starts]
        *starts, self._offsets[delta.index] = self._starts(
            delta.tokens, end, self._params.skip_special_tokens
        )
        tokens += delta.tokens
        scores += delta.scores
        return {
            "tokens": [self._token_name(token) for token in tokens],
            "token_logprobs": [score and max(score.logprob, LOWEST_LOGPROB) for score in scores],
            "top_logprobs": [
                score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets + starts,
        }

    def _starts(self, tokens: list[int], start: int, skip_special_tokens: bool) -> list[int]:
        """The character at which each token starts, and then the end."""
        spell = self._tokenizer.spelling(skip_special_tokens)
        lengths = (len(spell(token).translate(None, _CONTINUATION_BYTES)) for token in tokens)
        return list(accumulate(lengths, initial=start))

    def _top(self, token: int, score: Score) -> dict[str, float]:
        top: dict[str, float] = {}
        for other, logprob in (
            *zip(score.top_tokens, score.top_logprobs, strict=True),
            (token, score.logprob),
        ):
            top.setdefault(self._token_name(other), max(logprob, LOWEST_LOGPROB))
        return top
