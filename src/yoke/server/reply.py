"""What a generating route gives to `Exchange`: valid requests, and how to write their results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import msgspec

from yoke.frontend.choice import Delta
from yoke.frontend.frontend import Frontend
from yoke.frontend.generation import Generation
from yoke.frontend.validator import Request

Json = dict[str, Any]

encode = msgspec.json.Encoder().encode


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def named_event(payload: Json) -> bytes:
    return b"event: %b\n%b" % (payload["type"].encode(), event(payload))


class Reply(ABC):
    """Knows no HTTP. A stream is `beginning`, any number of `events`, and then `ending` or `failure`."""

    OPTIONS: ClassVar[type[msgspec.Struct]]  # the typed fields of the body
    STREAM_TYPE: ClassVar[bytes] = b"text/event-stream; charset=utf-8"
    KEEP_ALIVE: ClassVar[bytes] = b": keep-alive\n\n"  # what a client of the stream skips

    def __init__(self, requests: Sequence[Request], stream: bool) -> None:
        self.requests = requests
        self.stream = stream

    @abstractmethod
    def whole(self, generation: Generation, deltas: list[Delta]) -> bytes:
        """The JSON of a reply that is not streamed. Each choice is one delta."""

    def beginning(self) -> bytes:
        """Sent once the requests are admitted."""
        return b""

    @abstractmethod
    def events(self, generation: Generation, deltas: list[Delta]) -> bytes: ...

    def ending(self, generation: Generation) -> bytes:
        return b""

    @abstractmethod
    def failure(self, status: int, message: str) -> bytes:
        """Ends a stream whose status has been sent already."""


# From the front end, the body and the model's name. It may block, on an image or a grammar.
ReplyKind = Callable[[Frontend, Json, str], Reply]
