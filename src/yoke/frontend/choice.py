"""One sequence's way out: the core's tokens become text, cut at the first stop."""

from itertools import count
from typing import Literal

import msgspec

from yoke.core.messages import Add, Update
from yoke.frontend.detokenizer import Detokenizer
from yoke.frontend.stops import StopFilter
from yoke.frontend.tokenizer import Tokenizer
from yoke.frontend.validator import Request
from yoke.sampling import Score

FinishReason = Literal["stop", "length", "abort"]

_ids = count()


class Delta(msgspec.Struct, gc=False):
    """What a choice has gained since it was last read. A reply that is not streamed is one delta."""

    index: int  # among all the choices of the generation
    prompt_index: int
    first: bool
    text: str
    tokens: list[int]
    scores: list[Score]  # one for each token, if asked for
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or stop token; None for the model's own EOS


class Choice:
    def __init__(self, request: Request, prompt_index: int, number: int, tokenizer: Tokenizer) -> None:
        """The prompt's choice `number`, of `request.params.n`."""
        params = request.params
        self.id = next(_ids)
        self.request = request
        self.prompt_index = prompt_index
        self.number = number
        self.finish_reason: FinishReason | None = None
        self.length = 0  # tokens
        self.queued: float | None = None  # seconds, until its first admission
        # By `time.monotonic`. The last two are kept only under an observer.
        self.arrived = request.arrived
        self.first_token: float | None = None
        self.last_token: float | None = None
        self._stop_reason: str | int | None = None
        self._detokenizer = Detokenizer(tokenizer.spelling(params.skip_special_tokens, request.kept_tokens))
        self._stops = StopFilter(params.stop, params.include_stop_str_in_output) if params.stop else None
        self._first = True
        # Not yet read:
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._scores: list[Score] = []

    def message(self) -> Add:
        request, sampler = self.request, self.request.sampler
        if self.number:
            sampler = msgspec.structs.replace(sampler, choice=self.number, prompt_logprobs=None)
        return Add(
            self.id,
            request.tokens,
            request.max_tokens,
            sampler,
            request.priority,
            request.cache_salt,
            request.grammar,
            request.images,
        )

    def extend(self, update: Update) -> None:
        params = self.request.params
        if update.queued is not None:
            self.queued = update.queued
        stop_place = len(update.tokens) - 1 if update.finish == "stop" else None
        for place, token in enumerate(update.tokens):
            self.length += 1
            self._tokens.append(token)
            if update.scores:
                self._scores.append(update.scores[place])
            if params.detokenize and (place != stop_place or params.include_stop_str_in_output):
                self._write(self._detokenizer.push(token))
                if self.finish_reason:
                    return
        if update.finish == "stop":
            token = update.tokens[-1]
            self.finish("stop", None if token in self.request.eos_tokens else token)
        elif update.finish == "length":
            self.finish("length")

    def finish(self, reason: FinishReason, stop_reason: int | None = None) -> None:
        self.finish_reason, self._stop_reason = reason, stop_reason
        self._write(self._detokenizer.flush())
        if self._stops:
            self._pieces.append(self._stops.flush())

    def take(self) -> Delta:
        delta = Delta(
            self.prompt_index * self.request.params.n + self.number,
            self.prompt_index,
            self._first,
            "".join(self._pieces),
            self._tokens,
            self._scores,
            self.finish_reason,
            self._stop_reason,
        )
        self._first, self._pieces, self._tokens, self._scores = False, [], [], []
        return delta

    def _write(self, text: str) -> None:
        if self._stops:
            text = self._stops.push(text, armed=self.length > self.request.params.min_tokens)
            if self._stops.found:
                self.finish_reason, self._stop_reason = "stop", self._stops.found
        self._pieces.append(text)
