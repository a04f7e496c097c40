"""The routes, and the layers that a request passes on its way to them."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property, partial

from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from yoke.frontend.async_frontend import AsyncFrontend
from yoke.frontend.frontend import Frontend
from yoke.server.absent import absent_routes
from yoke.server.auth import RequireKey
from yoke.server.body import CommonOptions, served_name
from yoke.server.chat import ChatReply
from yoke.server.completions import CompletionReply
from yoke.server.errors import HANDLERS, HttpError
from yoke.server.exchange import Exchange
from yoke.server.generate import GenerateReply, NulGenerateReply
from yoke.server.lanes import Lanes
from yoke.server.messages import CountOptions, MessageReply, count_tokens
from yoke.server.metrics import Metrics
from yoke.server.openapi import Endpoint, openapi
from yoke.server.pace import Pace
from yoke.server.page import page_routes
from yoke.server.prefix import StripPrefix
from yoke.server.reply import Json, ReplyKind, encode
from yoke.server.responses import ResponseReply
from yoke.server.settings import ServerConfig
from yoke.server.sites import RefuseOtherSites
from yoke.server.status import status
from yoke.server.tally import Tally
from yoke.server.tokens import DetokenizeOptions, TokenizeOptions, detokenize, tokenize
from yoke.version import __version__

_JSON = "application/json"
_GENERATING = (
    ("/v1/completions", "Continue prompts", CompletionReply),
    ("/v1/chat/completions", "Answer a conversation", ChatReply),
    ("/v1/responses", "Answer by the Responses API, storing nothing", ResponseReply),
    ("/v1/messages", "Answer by Anthropic's Messages API", MessageReply),
    ("/generate", "Continue a prompt, as vLLM's first API did", GenerateReply),
)
_ANSWERING = (
    ("/v1/messages/count_tokens", "The length of a conversation in tokens", count_tokens, CountOptions),
    ("/tokenize", "The tokens of a prompt or a conversation", tokenize, TokenizeOptions),
    ("/detokenize", "The text of tokens", detokenize, DetokenizeOptions),
)


def build_app(frontend: AsyncFrontend, settings: ServerConfig, loopback_port: int | None) -> ASGIApp:
    endpoints, page = _Api(frontend, settings).endpoints, page_routes(settings.prefix)
    routes = [Route(each.path, each.handler, methods=each.methods) for each in endpoints]
    app: ASGIApp = Starlette(routes=[*routes, *page, *absent_routes()], exception_handlers=HANDLERS)
    if settings.api_key:
        open_paths = [each.path for each in endpoints if not each.needs_key] + [each.path for each in page]
        app = RequireKey(app, settings.api_key, open_paths)
    else:
        app = RefuseOtherSites(app, settings, loopback_port)
    if settings.origins:  # outside the key: a preflight brings none, and a page must be able to read a 401
        app = CORSMiddleware(
            app,
            allow_origins=settings.origins,
            allow_methods=[method.upper() for method in settings.allowed_methods] or ["*"],
            allow_headers=settings.allowed_headers or ["*"],
            allow_credentials=settings.allow_credentials,
        )
    return StripPrefix(app, settings.prefix)


class _Api:
    def __init__(self, frontend: AsyncFrontend, settings: ServerConfig) -> None:
        self._frontend = frontend
        self._settings = settings
        self._names = settings.served_model_name or (frontend.config.model,)
        self._created = datetime.now(UTC).replace(microsecond=0)
        self._lanes = Lanes(frontend.config.max_num_queued_reqs, frontend.max_body_bytes)
        self._tally = frontend.observer = Tally(settings.enable_log_requests)
        self._pace = Pace(frontend, self._tally, log=not settings.disable_log_stats)
        self._metrics = Metrics(frontend, self._tally, self._pace, self._names[0])

    @cached_property
    def endpoints(self) -> list[Endpoint]:
        generating = [
            Endpoint(
                path,
                summary,
                partial(self.complete, kind),
                kind.OPTIONS,
                sampling=kind is GenerateReply or issubclass(kind.OPTIONS, CommonOptions),
                types=(_JSON, kind.STREAM_TYPE.decode().partition(";")[0]),
            )
            for path, summary, kind in _GENERATING
        ]
        answering = [
            Endpoint(path, summary, partial(self.answer, work), body)
            for path, summary, work, body in _ANSWERING
        ]
        return [
            *generating,
            *answering,
            Endpoint("/v1/models", "The served names", self.models),
            Endpoint("/v1/models/{name:path}", "One served name", self.model),
            Endpoint("/health", "Whether the engine is ready", self.health, types=(), needs_key=False),
            Endpoint("/ping", "The same as /health", self.health, types=(), needs_key=False, also_post=True),
            Endpoint("/version", "Yoke's version", self.version),
            Endpoint("/load", "The number of unfinished sequences", self.load),
            Endpoint("/metrics", "Prometheus metrics", self.metrics, types=("text/plain",)),
            Endpoint("/status", "What the page shows of the cluster", self.status),
            Endpoint("/openapi.json", "This document", self.openapi),
        ]

    async def complete(self, kind: ReplyKind, request: Request) -> Exchange:
        if kind is GenerateReply and self._settings.nul_delimiter:
            kind = NulGenerateReply
        reply = await self._lanes.prepare(request, lambda body: kind(self._frontend, body, self._asked(body)))
        self._pace.wake()
        return Exchange(self._frontend, reply)

    async def answer(self, work: Callable[[Frontend, Json], Json], request: Request) -> Response:
        def encoded(body: Json) -> bytes:
            self._asked(body)
            return encode(work(self._frontend, body))

        return Response(await self._lanes.prepare(request, encoded), media_type=_JSON)

    async def models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._card(name) for name in self._names]})

    async def model(self, request: Request) -> Response:
        return _json(self._card(served_name(request.path_params["name"], self._names)))

    async def health(self, request: Request) -> Response:
        self._require("ready")
        return Response()

    async def version(self, request: Request) -> Response:
        return _json({"version": __version__})

    async def load(self, request: Request) -> Response:
        return _json({"server_load": self._frontend.open_sequences})

    async def metrics(self, request: Request) -> Response:
        self._require("ready", "recovering")
        return self._metrics.response(request.headers.get("accept", ""))

    async def status(self, request: Request) -> Response:
        return _json(status(self._frontend, self._tally, self._names[0]))

    async def openapi(self, request: Request) -> Response:
        return _json(openapi(self.endpoints, self._settings.prefix, bool(self._settings.api_key)))

    def _card(self, name: str) -> Json:
        self._require("ready", "recovering")
        return {
            "id": name,
            "object": "model",
            "created": int(self._created.timestamp()),
            "owned_by": "yoke",
            "root": self._frontend.config.model,
            "parent": None,
            "max_model_len": self._frontend.validator.max_model_len,
            # Anthropic's clients ask at the same path, and need these.
            "type": "model",
            "display_name": name,
            "created_at": self._created,
            "lifecycle": "active",
        }

    def _asked(self, body: Json) -> str:
        """The name of the model that a body asks for, provided that it can be served now."""
        self._require("ready", "recovering")
        return served_name(body.get("model", ""), self._names)

    def _require(self, *states: str) -> None:
        if (health := self._frontend.health) not in states:
            raise HttpError(503, f"The engine's state is: {health}.")


def _json(content: Json) -> Response:
    return Response(encode(content), media_type=_JSON)
