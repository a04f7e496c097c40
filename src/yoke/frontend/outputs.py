"""Results in vLLM's shapes."""

from dataclasses import dataclass

from yoke.frontend.choice import Delta
from yoke.frontend.generation import Generation
from yoke.frontend.tokenizer import Tokenizer
from yoke.sampling import Score

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # None unless logprobs were asked for
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself, then the likeliest ones
    finish_reason: str | None = None  # stop, length or abort
    stop_reason: str | int | None = None  # the stop string or stop token; None for the model's own EOS

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


def logprob_tables(tokens: list[int], scores: list[Score], tokenizer: Tokenizer) -> list[dict[int, Logprob]]:
    def entry(token: int, logprob: float, rank: int) -> Logprob:
        return Logprob(
            max(logprob, LOWEST_LOGPROB), rank, tokenizer.token_bytes(token).decode(errors="replace")
        )

    tables = []
    for token, score in zip(tokens, scores, strict=True):
        table = {token: entry(token, score.logprob, score.rank)}
        for rank, (other, logprob) in enumerate(zip(score.top_tokens, score.top_logprobs, strict=True), 1):
            if other != token:
                table[other] = entry(other, logprob, rank)
        tables.append(table)
    return tables


def prompt_logprobs(
    generation: Generation, prompt_index: int, tokenizer: Tokenizer
) -> list[dict[int, Logprob] | None] | None:
    scores = generation.prompt_scores.get(prompt_index)
    if scores is None:
        return None
    return [None, *logprob_tables(generation.requests[prompt_index].tokens[1:], scores, tokenizer)]


class OutputReader:
    """Reads a generation of one prompt as `RequestOutput`s. An output never changes once it is returned."""

    def __init__(
        self, request_id: str, generation: Generation, tokenizer: Tokenizer, cumulative: bool
    ) -> None:
        self._request_id = request_id
        self._generation = generation
        self._tokenizer = tokenizer
        self._cumulative = cumulative
        self._latest: dict[int, CompletionOutput] = {}
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None

    def read(self) -> RequestOutput:
        generation = self._generation
        if generation.error:
            raise generation.error
        [request] = generation.requests
        first = not self._latest
        if first:
            self._prompt_logprobs = prompt_logprobs(generation, 0, self._tokenizer)
        news = {delta.index: self._completion(delta) for delta in generation.take()}
        self._latest |= news
        shown = self._latest if self._cumulative else news
        return RequestOutput(
            request_id=self._request_id,
            prompt=request.text,
            prompt_token_ids=request.tokens,
            prompt_logprobs=self._prompt_logprobs if first or self._cumulative else None,
            outputs=[shown[index] for index in sorted(shown)],
            finished=generation.done,
            num_cached_tokens=generation.cached_tokens.get(0, 0),
        )

    def _completion(self, delta: Delta) -> CompletionOutput:
        scored = self._generation.requests[0].params.logprobs is not None
        before = self._latest.get(delta.index) or CompletionOutput(delta.index, "", [], None, None)
        text, tokens = delta.text, delta.tokens
        tables = logprob_tables(tokens, delta.scores, self._tokenizer) if scored else []
        if self._cumulative:
            text, tokens, tables = (
                before.text + text,
                before.token_ids + tokens,
                (before.logprobs or []) + tables,
            )
        total = sum((score.logprob for score in delta.scores), before.cumulative_logprob or 0.0)
        return CompletionOutput(
            index=delta.index,
            text=text,
            token_ids=tokens,
            cumulative_logprob=total if scored else None,
            logprobs=tables if scored else None,
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
        )
