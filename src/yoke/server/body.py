"""A request's JSON body, and the fields that both kinds of completion share."""

import asyncio
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from yoke.errors import RequestError
from yoke.frontend import limits
from yoke.frontend.params import SamplingParams
from yoke.frontend.unsupported import refuse_unsupported
from yoke.server.errors import HttpError

_SAMPLING_FIELDS = {entry.name for entry in fields(SamplingParams)} - {"output_kind", "detokenize"}
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")

# A body up to this size takes about a millisecond to prepare, unless it brings a grammar or an image.
_INLINE_BYTES = 4096
# Any field that does has one of these in its name, or hides it by an escape. A false match is harmless.
_SLOW_FIELD = re.compile(rb"tool|function|format|structur|guided|bad_words|image|\\u00[4-7]")
# Not the loop's own pool: threads here wait for images, and no running stream may queue behind them.
_PREPARERS = ThreadPoolExecutor(32, "yoke-prepare")

Options = TypeVar("Options", bound=msgspec.Struct)
Prepared = TypeVar("Prepared")


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CommonOptions(msgspec.Struct, kw_only=True):
    """What a body holds beside its `SamplingParams`. Unknown fields are ignored."""

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    best_of: int | None = None
    priority: int = 0
    cache_salt: str = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


async def read_body(request: Request) -> bytes:
    declared = int(request.headers.get("content-length", 0))
    body = bytearray()
    if declared <= limits.MAX_BODY_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limits.MAX_BODY_BYTES:
                break
    if max(declared, len(body)) > limits.MAX_BODY_BYTES:
        raise HttpError(413, f"The body is larger than the limit of {limits.MAX_BODY_BYTES} bytes.")
    return bytes(body)


async def prepare(data: bytes, build: Callable[[dict[str, Any]], Prepared]) -> Prepared:
    """Parse a body and build on it, in a thread unless that is sure to be quick."""
    if len(data) <= _INLINE_BYTES and not _SLOW_FIELD.search(data):
        return build(parse_body(data))
    return await asyncio.get_running_loop().run_in_executor(_PREPARERS, lambda: build(parse_body(data)))


def parse_body(data: bytes) -> dict[str, Any]:
    """The body's fields. One that is null counts as left out."""
    try:
        body = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except RecursionError:
        raise RequestError("The body is nested too deeply.") from None
    except msgspec.ValidationError as error:
        raise RequestError(f"The body must be a JSON object with finite numbers: {error}.") from None
    except ValueError as error:
        hint = " Is there a lone surrogate in a string?" if _SURROGATE.search(data) else ""
        raise RequestError(f"The body is not valid JSON: {error}.{hint}") from None
    refuse_unsupported(body)
    return {name: value for name, value in body.items() if value is not None}


def read_options(body: dict[str, Any], kind: type[Options]) -> Options:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)|field `(\w+)`", str(error))
        message = f"Invalid request: {str(error).replace('`$.', '`')}."
        raise RequestError(message, field and (field[1] or field[2])) from None


def read_params(body: Mapping[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
    given = {name: body[name] for name in _SAMPLING_FIELDS & body.keys()}
    params = SamplingParams(**{**defaults, **given})
    if body.get("best_of", params.n) not in (1, params.n):
        raise RequestError("best_of is not supported unless it equals n.", "best_of")
    return params
