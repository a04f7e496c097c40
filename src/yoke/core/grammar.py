"""One request's place in its grammar, and the threads that work out which tokens may come next."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher

_SLOW_SECONDS = 0.005  # most masks take a hundredth of this
_THREADS = {False: 4, True: 2}  # by `Grammar.slow`


class Grammar:
    """While it is `busy`, it belongs to the thread that calls `compute`."""

    def __init__(self, matcher: "LLMatcher", prompt_length: int) -> None:
        self.busy = False
        self.position = prompt_length  # of the token that the first mask is for
        self.draft: Sequence[int] = ()
        self.masks: list[bytes] = []  # the first, then one after each token of the draft that is allowed
        self.error: str | None = None
        self._start = matcher
        self._matcher: LLMatcher | None = None  # a copy, made when first needed: it may take megabytes
        self._unread: Sequence[int] = ()
        self._seconds = 0.0  # that a mask takes: a peak, which fades

    @property
    def slow(self) -> bool:
        return self._seconds > _SLOW_SECONDS

    def is_ready(self, position: int) -> bool:
        return not self.busy and self.position == position and bool(self.masks or self.error)

    def order(self, tokens: list[int], draft: Sequence[int]) -> None:
        """Say what `compute` is to do. `tokens` are all of the request's."""
        self._unread, self.position, self.draft = tokens[self.position :], len(tokens), draft
        self.busy = True

    def compute(self) -> None:
        """llguidance lets go of the GIL for each mask."""
        began = time.thread_time()
        try:
            masks = self._compute()
        except BaseException as error:  # a panic in Rust is no Exception, and no request may wait for ever
            masks, self.error = [], f"{type(error).__name__}: {error}"
        self._seconds = max((time.thread_time() - began) / (len(masks) or 1), self._seconds / 2)
        self.masks, self.busy = masks, False

    def _compute(self) -> list[bytes]:
        matcher = self._matcher = self._matcher or self._start.deep_copy()
        matcher.consume_tokens(list(self._unread))
        masks = [matcher.compute_bitmask()]
        if matcher.is_error():
            masks, self.error = [], matcher.get_error().partition("\n")[0]
        elif self.draft:
            # On a copy: some grammars cannot roll back, and a mere guess must not spoil the matcher.
            trial = matcher.deep_copy()
            for token in self.draft:
                trial.consume_token(token)
                mask = trial.compute_bitmask()
                if trial.is_error():
                    break
                masks.append(mask)
        return masks


class GrammarThreads:
    """Slow grammars have threads of their own, so that quick ones never queue behind them."""

    def __init__(self, done: Callable[[], object]) -> None:
        """`done` is called, on a thread, after each grammar that ends with none waiting for its turn."""
        self._done = done
        self._queues = {slow: queue.SimpleQueue[Grammar | None]() for slow in _THREADS}
        self._threads: list[threading.Thread] = []
        self._closed = False

    @property
    def behind(self) -> bool:
        """Whether a grammar may now end without a call of `done`."""
        return not all(each.empty() for each in self._queues.values())

    def compute(self, grammar: Grammar) -> None:
        if not self._threads:
            for slow, count in _THREADS.items():
                for _ in range(count):
                    thread = threading.Thread(target=self._work, args=[slow], name="yoke-mask", daemon=True)
                    self._threads.append(thread)
                    thread.start()
        self._queues[grammar.slow].put(grammar)

    def close(self) -> None:
        self._closed = True
        for each in self._queues.values():
            for _ in self._threads:
                each.put(None)
        for thread in self._threads:
            thread.join(1)  # not for ever: a finalizer on that very thread may be waiting for this one

    def _work(self, slow: bool) -> None:
        grammars = self._queues[slow]
        while (grammar := grammars.get()) and not self._closed:
            grammar.compute()
            if grammars.empty() and not self._closed:
                self._done()
