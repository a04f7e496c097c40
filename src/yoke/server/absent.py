"""Routes of vLLM that Yoke lacks. Each says so, which a bare 404 would not."""

from functools import partial
from typing import NoReturn

from starlette.requests import Request
from starlette.routing import Route

from yoke.server.errors import HttpError

_PATHS = {
    "it generates text, and has no embedding, scoring or classification": (
        "/v1/embeddings",
        "/v2/embed",
        "/pooling",
        "/classify",
        "/score",
        "/v1/score",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
    ),
    "it reads no audio": ("/v1/audio/transcriptions", "/v1/audio/translations"),
    "it loads no LoRA adapters. Merge the adapter into the model": (
        "/v1/load_lora_adapter",
        "/v1/unload_lora_adapter",
    ),
    "it stores no responses. Send the whole conversation each time": ("/v1/responses/{id:path}",),
    "it has no SageMaker route. Use /v1/chat/completions or /v1/completions": ("/invocations",),
    "it has no development mode": ("/sleep", "/wake_up", "/is_sleeping", "/collective_rpc"),
    "it has no development mode. A new cache_salt gives a request an empty cache": ("/reset_prefix_cache",),
}


def absent_routes() -> list[Route]:
    return [
        Route(path, partial(_refuse, reason), methods=["GET", "POST", "DELETE"])
        for reason, paths in _PATHS.items()
        for path in paths
    ]


async def _refuse(reason: str, request: Request) -> NoReturn:
    # Not 501, which OpenAI's client would retry.
    raise HttpError(404, f"Yoke does not have {request.scope['path']:.200}: {reason}.")
