"""Counts and times of the requests, kept as they pass. Everything here is on the server's event loop."""

import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from yoke.frontend.choice import Choice

logger = logging.getLogger(__name__)

# The buckets' upper bounds are vLLM's, since dashboards and alerts name them.
# fmt: off
_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160,
    640, 2560,
)
_NEXT_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
# fmt: on
_TOKENS = tuple(digit * 10**power for power in range(8) for digit in (1, 2, 5))
_CHOICES = (1, 2, 5, 10, 20)


class Histogram:
    """prometheus_client's own takes two locks and walks its buckets, which is too much for each token."""

    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = [float(bound) for bound in bounds]
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is for all above the bounds
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Tally:
    """The front end's observer. A request here is one sequence, as in vLLM."""

    def __init__(self, log_requests: bool) -> None:
        self._log_requests = log_requests
        self.prompt_tokens = 0  # as in `usage`: a prompt counts once, whatever its `n`
        self.generated_tokens = 0
        self.endings = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.first_token = Histogram(_FIRST_TOKEN)
        self.between_tokens = Histogram(_NEXT_TOKEN)
        # Of the requests that ran to their end:
        self.per_token = Histogram(_NEXT_TOKEN)
        self.whole = Histogram(_REQUEST)
        self.queued = Histogram(_REQUEST)
        self.prefill = Histogram(_REQUEST)
        self.decode = Histogram(_REQUEST)
        self.inference = Histogram(_REQUEST)
        self.prompt_lengths = Histogram(_TOKENS)
        self.reply_lengths = Histogram(_TOKENS)
        self.max_tokens = Histogram(_TOKENS)
        self.choices = Histogram(_CHOICES)

    def advanced(self, choice: Choice, new_tokens: int, now: float) -> None:
        self.generated_tokens += new_tokens
        if choice.last_token is None:
            self.first_token.add(now - choice.arrived)
            self._count_prompt(choice)
        else:
            self.between_tokens.add(now - choice.last_token)

    def ended(self, choice: Choice, now: float) -> None:
        reason = choice.finish_reason or "error"
        self.endings[reason] += 1
        if reason in ("stop", "length"):
            self._finished(choice, now)
        if self._log_requests:
            logger.info(
                "Request %d ended by %s after %.3f s: %d prompt tokens, %d generated.",
                *(choice.id, reason, now - choice.arrived, len(choice.request.tokens), choice.length),
            )

    def _finished(self, choice: Choice, now: float) -> None:
        request, queued = choice.request, choice.queued or 0.0
        whole, decode = now - choice.arrived, now - (choice.first_token or now)
        self.whole.add(whole)
        self.queued.add(queued)
        self.prefill.add(whole - queued - decode)
        self.decode.add(decode)
        self.inference.add(whole - queued)
        if choice.length > 1:
            self.per_token.add(decode / (choice.length - 1))
        elif not choice.length:  # it only scored its prompt
            self._count_prompt(choice)
        self.prompt_lengths.add(len(request.tokens))
        self.reply_lengths.add(choice.length)
        self.max_tokens.add(request.max_tokens)
        if not choice.number:
            self.choices.add(request.params.n)

    def _count_prompt(self, choice: Choice) -> None:
        if not choice.number:
            self.prompt_tokens += len(choice.request.tokens)
