"""Failures in OpenAI's shape."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from yoke.errors import OverloadedError, RequestError, YokeError

_LINGER_SECONDS = 10
_TYPES = {401: "AuthenticationError", 500: "InternalServerError"}


class HttpError(YokeError):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


def error_body(status: int, message: str, param: str | None = None) -> bytes:
    kind = _TYPES.get(status) or HTTPStatus(status).name.title().replace("_", "") + "Error"
    return msgspec.json.encode({"error": {"message": message, "type": kind, "param": param, "code": status}})


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    if status == 503:
        headers = {"retry-after": "1"}
    kind = _LingeringResponse if status == 413 else Response
    return kind(error_body(status, message, param), status, headers, "application/json")


class _LingeringResponse(Response):
    """Answers at once, then discards the rest of the upload: closing on unread data would lose the answer."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [*self.raw_headers, (b"connection", b"close")]
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


async def _respond(request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            return error_response(400, str(error), error.param)
        case HttpError():
            return error_response(error.status, str(error), error.param)
        case OverloadedError():
            return error_response(503, str(error))
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
            return error_response(error.status_code, message, headers=error.headers)
        case ClientDisconnect():
            return error_response(400, "The body ended early.")
    return error_response(500, "An unexpected error occurred. The server's log has the details.")


# Starlette also logs what only the entry for `Exception` catches.
HANDLERS: dict[Any, Any] = dict.fromkeys(
    (RequestError, HttpError, OverloadedError, HTTPException, ClientDisconnect, Exception), _respond
)
