"""Speculation: when a guess at a request's next tokens is worth its rows in a step.

A step draws a token after each token of a draft. A draw counts only if the draft was right up to it, and
draws depend on nothing but the position and the logits, so the reply is the one that it would have been.
"""

import itertools
import math

from yoke.config import EngineConfig
from yoke.core.ngrams import Ngrams
from yoke.core.request import Request

# The rows at which a step's arithmetic takes as long as reading the weights. Fewer come almost free.
HOST_RIDGE, CARD_RIDGE = 6, 64
_WORTHWHILE = 1.2  # the least gain, since the next step cannot be sent before one with a draft is done
_HOPELESS = 0.1  # a chance


class Drafter:
    def __init__(self, config: EngineConfig, ridge: int) -> None:
        self._longest = config.num_speculative_tokens if config.speculation else 0
        self._most_rows = max(config.max_num_seqs, CARD_RIDGE)  # a card has no graph for more
        self._ridge = ridge

    def open(self, load: int) -> bool:
        """Whether a step of this many requests has room for drafts. If not, no text is even looked at."""
        self._load, self._room = load, min(self._longest, self._most_rows // load - 1)
        return self._room > 0 and load < self._ridge

    def length(self, request: Request) -> int:
        """Of the draft that would bring the most tokens a second, if the whole step had the like."""
        if request.grammar and request.grammar.slow:
            return 0
        ngrams = request.ngrams = request.ngrams or Ngrams()
        ngrams.follow(request.tokens)
        most = min(self._room, request.last_read - len(request.tokens))
        length, tokens, best = 0, 1.0, _WORTHWHILE / self._duration(1)
        for drafted, chance in enumerate(ngrams.chances(most), 1):
            if chance < _HOPELESS:
                break
            tokens += chance
            if (rate := tokens / self._duration(1 + drafted)) > best:
                length, best = drafted, rate
        return length

    def draft(self, request: Request, room: int) -> tuple[int, ...]:
        """It holds no stop token, since nothing that follows one is of use."""
        if (length := min(self.length(request), room)) <= 0:
            return ()
        assert request.ngrams
        guess, stops = request.ngrams.guess(request.tokens, length), request.sampler.stop_tokens
        return tuple(itertools.takewhile(lambda token: token not in stops, guess))

    def _duration(self, rows: int) -> float:
        return math.hypot(self._ridge, self._load * rows)


def accepted(draft: tuple[int, ...], draws: list[int]) -> list[int]:
    """The draws that count. A first that failed is returned; a later one is left for the next step."""
    count = 1
    while count < len(draws) and draws[count - 1] == draft[count - 1] and draws[count] >= 0:
        count += 1
    return draws[:count]
