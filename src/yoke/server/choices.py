"""What the replies of both kinds of completion share: the envelope, the choices and usage."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar
from uuid import uuid4

import msgspec

from yoke.errors import RequestError
from yoke.frontend import limits
from yoke.frontend.choice import Delta
from yoke.frontend.generation import Generation
from yoke.frontend.tokenizer import Tokenizer
from yoke.frontend.validator import Request
from yoke.server.body import CommonOptions
from yoke.server.errors import error_body
from yoke.server.reply import Json, Reply, encode, event

_DONE = b"data: [DONE]\n\n"


class ChoicesReply(Reply):
    """Whole or streamed, a choice is written from deltas."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, requests: Sequence[Request], options: CommonOptions, model: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(requests, options.stream)
        self._options = options
        self._params = requests[0].params
        self._tokenizer = tokenizer
        self._prompt_tokens = sum(len(request.tokens) for request in requests)
        self._completion_tokens = 0
        self._opened = False
        self._envelope = {
            "id": f"{self.ID_PREFIX}-{options.request_id or uuid4().hex}",
            "object": self.CHUNK_OBJECT if self.stream else self.WHOLE_OBJECT,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, generation: Generation, deltas: list[Delta]) -> bytes:
        self._completion_tokens = sum(len(delta.tokens) for delta in deltas)
        # One at a time, since the encoder holds the GIL.
        choices = [msgspec.Raw(encode(self._choice(generation, delta))) for delta in deltas]
        usage = self._usage(generation)
        return encode({**self._envelope, "choices": choices, "usage": usage, **self._opening(generation)})

    def events(self, generation: Generation, deltas: list[Delta]) -> bytes:
        events = []
        for delta in deltas:
            if delta.first and (greeting := self._greeting(delta.index)):
                events.append(self._event(generation, greeting))
            self._completion_tokens += len(delta.tokens)
            events += [self._event(generation, chunk) for chunk in self._chunks(generation, delta)]
        return b"".join(events)

    def ending(self, generation: Generation) -> bytes:
        if not self._options.stream_options.include_usage:
            return _DONE
        return event({**self._envelope, "choices": [], "usage": self._usage(generation)}) + _DONE

    def failure(self, status: int, message: str) -> bytes:
        return event(error_body(status, message)) + _DONE

    @abstractmethod
    def _choice(self, generation: Generation, delta: Delta) -> Json: ...

    def _chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        """A delta as the choices of one or more events."""
        return [self._choice(generation, delta)]

    def _greeting(self, index: int) -> Json | None:
        """What a streamed choice sends ahead of its first tokens."""
        return None

    def _opening(self, generation: Generation) -> Json:
        """Fields that are sent once, beside the choices."""
        return {}

    def _event(self, generation: Generation, choice: Json) -> bytes:
        chunk = {**self._envelope, "choices": [choice]}
        if not self._opened:
            self._opened = True
            chunk |= self._opening(generation)
        if self._options.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage(generation)
        return event(chunk)

    def _usage(self, generation: Generation) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(generation.cached_tokens.values())},
        }

    def _token_name(self, token: int) -> str:
        """A token in logprobs. Parts of characters are spelt in bytes, which keeps their names distinct."""
        if self._options.return_tokens_as_token_ids:
            return f"token_id:{token}"
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _limit_echo(self, copies: int) -> None:
        """A small request could otherwise ask for gigabytes of its own prompt."""
        echoed = self._prompt_tokens * copies * (1 + (self._params.prompt_logprobs or 0))
        if echoed > limits.MAX_ECHOED_TOKENS:
            raise RequestError(
                f"The reply would repeat {echoed} prompt tokens, counting each choice and each alternative; "
                f"the limit is {limits.MAX_ECHOED_TOKENS}.",
                "prompt",
            )
