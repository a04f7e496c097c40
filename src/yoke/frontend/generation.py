"""The choices that one caller waits for. They start together and fail together."""

from collections.abc import Callable, Sequence

from yoke.core.messages import Update
from yoke.errors import EngineError, RequestError
from yoke.frontend.choice import Choice, Delta
from yoke.frontend.tokenizer import Tokenizer
from yoke.frontend.validator import Request
from yoke.sampling import Score


class Generation:
    def __init__(
        self, requests: Sequence[Request], tokenizer: Tokenizer, notify: Callable[[], object], stream: bool
    ) -> None:
        """The requests share their parameters. `notify` is called at the end, or on all news if `stream`."""
        self.requests = requests
        self.choices = [
            Choice(request, prompt_index, number, tokenizer)
            for prompt_index, request in enumerate(requests)
            for number in range(request.params.n)
        ]
        self.prompt_scores: dict[int, list[Score]] = {}  # by prompt index
        self.cached_tokens: dict[int, int] = {}  # by prompt index
        self.error: EngineError | RequestError | None = None
        self._notify = notify
        self._stream = stream
        self._unfinished = len(self.choices)
        self._unscored = len(requests) if requests[0].params.prompt_logprobs is not None else 0
        self._unread: dict[int, Choice] = {}

    @property
    def done(self) -> bool:
        return not self._unfinished

    def advance(self, choice: Choice, update: Update) -> None:
        if update.finish == "error":
            self.error = (RequestError if update.invalid else EngineError)(update.error or "")
            return
        if not choice.number and choice.prompt_index not in self.cached_tokens:
            self.cached_tokens[choice.prompt_index] = update.cached_tokens
            if self._unscored:
                self.prompt_scores[choice.prompt_index] = update.prompt_scores or []
                self._unscored -= 1
        choice.extend(update)
        self._unread[choice.id] = choice
        if choice.finish_reason:
            self._unfinished -= 1
        # Any choice's first delta may report the prompt's scores, so none is announced before those.
        if not self._unfinished or (self._stream and not self._unscored):
            self._notify()

    def end(self) -> None:
        """Cut the unfinished choices short. After an error they get no finish reason."""
        if self.done:
            return
        if self.error and self._unscored:
            self._unread.clear()
        for choice in self.choices:
            if not choice.finish_reason and not self.error:
                choice.finish("abort")
                self._unread[choice.id] = choice
        self._unfinished = 0
        self._notify()

    def take(self) -> list[Delta]:
        """One delta for each choice with news, in order. A reader that lags gets fewer, longer ones."""
        unread, self._unread = self._unread, {}
        return [unread[key].take() for key in sorted(unread)]
