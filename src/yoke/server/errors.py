"""Failures in the shape of the API that was called: Anthropic's, or else OpenAI's."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from yoke.errors import EngineError, OverloadedError, RequestError, YokeError

_LINGER_SECONDS = 10
_TYPES = {401: "AuthenticationError", 500: "InternalServerError"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class HttpError(YokeError):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status) or HTTPStatus(status).name.title().replace("_", "") + "Error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def anthropic_error_body(status: int, message: str) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    if "maximum context length" in message:  # Anthropic's clients shorten a conversation on these words
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        anthropic = "/v1/messages" in scope["path"] or b"anthropic-version" in dict(scope["headers"])
        body = anthropic_error_body(status, message) if anthropic else error_body(status, message, param)
        kind = _LingeringResponse if status == 413 else Response
        await kind(msgspec.json.encode(body), status, headers, "application/json")(scope, receive, send)

    if status == 503:
        headers = {"retry-after": "1"}
    return respond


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


def describe(error: BaseException) -> tuple[int, str, str | None]:
    """A failure's status, its message and the field at fault."""
    match error:
        case RequestError():
            return 400, str(error), error.param
        case HttpError():
            return error.status, str(error), error.param
        case OverloadedError():
            return 503, str(error), None
        case EngineError():
            return 500, str(error), None
        case RecursionError():  # a body can be just shallow enough to decode, and too deep for what follows
            return 400, "The body is nested too deeply.", None
        case ClientDisconnect():
            return 400, "The body ended early.", None
    return 500, "An unexpected error occurred. The server's log has the details.", None


async def _respond(request: Request, error: Exception) -> ASGIApp:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        return error_response(error.status_code, message, headers=error.headers)
    return error_response(*describe(error))


# Starlette also logs what only the entry for `Exception` catches.
HANDLERS: dict[Any, Any] = dict.fromkeys(
    (RequestError, HttpError, OverloadedError, RecursionError, HTTPException, ClientDisconnect, Exception),
    _respond,
)
