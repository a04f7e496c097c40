"""A small blocking client of OpenAI's API. It follows no redirect and uses no proxy, so the key goes to
the server that was named and nowhere else.
"""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import msgspec

from yoke.errors import YokeError

_CONNECT_SECONDS = 10
_MOST_BYTES = 1 << 24  # of one event, or of a whole response
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Piece(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Choice(msgspec.Struct):
    delta: Piece = msgspec.field(default_factory=Piece)
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[Choice] = []
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class ServerError(YokeError):
    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it must start with http:// or https:// and a host")
            self._kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
            self._host, self._port = parts.hostname, parts.port or self._kind.default_port
        except ValueError as error:
            raise ServerError(f"--url {url} cannot be used: {error}.") from None
        self._url = url
        self._root = parts.path.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"}
        if key := (key or "").strip():
            if not key.isprintable() or not key.isascii():
                raise ServerError("The API key must be printable ASCII.")
            self._headers["Authorization"] = f"Bearer {key}"

    def first_model(self) -> str:
        with self._exchange("/models", None) as response:
            models = msgspec.json.decode(response.read(_MOST_BYTES), type=_Models).data
        if not models:
            raise ServerError(f"The server at {self._url} lists no model. Give --model-name.")
        return models[0].id

    def stream(self, path: str, body: dict[str, Any]) -> Generator[Choice, None, None]:
        """Closing the generator hangs up, which stops the reply on the server."""
        finished = False
        with self._exchange(path, json.dumps(body | {"stream": True}).encode()) as response:
            while line := response.readline(_MOST_BYTES):
                if not line.startswith(b"data:") or (payload := line[5:].strip()) == b"[DONE]":
                    continue
                chunk = msgspec.json.decode(payload, type=_Chunk)
                if chunk.error:
                    raise ServerError(f"The reply failed: {_message(payload)}")
                finished = finished or any(choice.finish_reason for choice in chunk.choices)
                yield from chunk.choices
        if not finished:
            raise ServerError(f"The server at {self._url} hung up before the reply's end.")

    @contextmanager
    def _exchange(self, path: str, body: bytes | None) -> Iterator[HTTPResponse]:
        try:
            with closing(self._kind(self._host, self._port, timeout=_CONNECT_SECONDS)) as connection:
                connection.connect()
                connection.sock.settimeout(None)  # a queue or a long prompt may take any time
                connection.request("POST" if body else "GET", self._root + path, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        hint = " Give its key as --api-key." if response.status == 401 else ""
                        said = _message(response.read(_MOST_BYTES))
                        raise ServerError(f"The server answered {response.status}: {said}{hint}")
                    yield response
        except ConnectionRefusedError:
            raise ServerError(
                f"Nothing listens at {self._url}. Start `yoke serve`, or give another --url."
            ) from None
        except msgspec.DecodeError as error:
            raise ServerError(f"The server at {self._url} does not speak OpenAI's API: {error}.") from None
        except (OSError, HTTPException, UnicodeError) as error:
            raise ServerError(f"The connection to {self._url} failed: {error}.") from None


def printable(text: str) -> str:
    """Text that cannot command a terminal, however it is cut: each control is spelt out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def _message(data: bytes) -> str:
    try:
        return f"{json.loads(data)['error']['message']:.1000}"
    except (ValueError, LookupError, TypeError):
        return data[:300].decode(errors="replace")
