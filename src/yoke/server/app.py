"""The routes."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from yoke.frontend import checks
from yoke.frontend.async_frontend import AsyncFrontend
from yoke.server.auth import RequireKey
from yoke.server.body import parse_body, read_body
from yoke.server.chat import ChatReply
from yoke.server.completions import CompletionReply
from yoke.server.errors import HANDLERS, HttpError
from yoke.server.exchange import Exchange
from yoke.server.reply import Json, Reply
from yoke.server.settings import ServerConfig

# A body up to this size takes about a millisecond to prepare. Larger ones go to a thread.
_INLINE_BYTES = 4096

ReplyKind = Callable[[AsyncFrontend, Json, str], Reply]


def build_app(frontend: AsyncFrontend, settings: ServerConfig) -> ASGIApp:
    api = _Api(frontend, settings.served_model_name or (frontend.config.model,))
    routes = [
        Route("/v1/completions", partial(api.complete, CompletionReply), methods=["POST"]),
        Route("/v1/chat/completions", partial(api.complete, ChatReply), methods=["POST"]),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/health", api.health),
    ]
    app = Starlette(routes=routes, exception_handlers=HANDLERS)
    return RequireKey(app, settings.api_key) if settings.api_key else app


class _Api:
    def __init__(self, frontend: AsyncFrontend, names: tuple[str, ...]) -> None:
        self._frontend = frontend
        self._names = names
        self._created = int(time.time())

    async def health(self, request: Request) -> Response:
        self._require("ready")
        return Response()

    async def models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._card(name) for name in self._names]})

    async def model(self, request: Request) -> Response:
        return _json(self._card(self._known(request.path_params["name"])))

    async def complete(self, kind: ReplyKind, request: Request) -> Exchange:
        data = await read_body(request)
        self._require("ready", "recovering")

        def prepare() -> Reply:
            body = parse_body(data)
            return kind(self._frontend, body, self._known(body.get("model", "")))

        reply = prepare() if len(data) <= _INLINE_BYTES else await asyncio.to_thread(prepare)
        return Exchange(self._frontend, reply)

    def _card(self, name: str) -> Json:
        self._require("ready", "recovering")
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "yoke",
            "root": self._frontend.config.model,
            "parent": None,
            "max_model_len": self._frontend.validator.max_model_len,
        }

    def _known(self, model: object) -> str:
        name = checks.text("model", model) or self._names[0]
        if name not in self._names:
            served = ", ".join(self._names)
            raise HttpError(
                404, f"The model `{name:.200}` does not exist. This server has {served}.", "model"
            )
        return name

    def _require(self, *states: str) -> None:
        if (health := self._frontend.health) not in states:
            raise HttpError(503, f"The engine's state is: {health}.")


def _json(content: Json) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")
