"""A request's JSON body, and the fields that the generating routes share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.requests import Request

from yoke.errors import RequestError
from yoke.frontend import checks
from yoke.frontend.params import SamplingParams
from yoke.frontend.structured import from_fields
from yoke.frontend.unsupported import refuse_unsupported, unsupported
from yoke.server.errors import HttpError

_NOT_SAMPLING = {"output_kind", "detokenize", "structured_outputs", "guided_decoding"}
SAMPLING_FIELDS = {entry.name for entry in fields(SamplingParams)} - _NOT_SAMPLING
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")

# Decoding holds the GIL, and so stops every stream, for a time that grows with the objects that it makes.
# These marks bound their number, also where a string holds JSON, as a tool call's arguments do.
_MARKS = (
    ("opening brackets", (b"[", b"{", rb"\u005b", rb"\u005B", rb"\u007b", rb"\u007B"), 2**19),
    ("colons", (b":", rb"\u003a", rb"\u003A"), 2**19),
    ("commas", (b",",), 2**22),
)

Options = TypeVar("Options", bound=msgspec.Struct)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CommonOptions(msgspec.Struct, kw_only=True):
    """What a body holds beside its `SamplingParams`. Unknown fields are ignored."""

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    request_id: Annotated[str, msgspec.Meta(max_length=256)] = ""
    best_of: int | None = None
    priority: int = 0
    cache_salt: str = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


async def read_body(request: Request, most: int) -> bytes:
    declared = int(request.headers.get("content-length", 0))
    body = bytearray()
    if declared <= most:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                break
    if max(declared, len(body)) > most:
        raise HttpError(413, f"The body is larger than the limit of {most} bytes.")
    return bytes(body)


def parse_body(data: bytes) -> dict[str, Any]:
    """The body's fields. One that is null counts as left out."""
    for name, marks, most in _MARKS:
        if len(data) > most and (count := sum(map(data.count, marks))) > most:
            raise RequestError(f"The body has {count} {name}; the limit is {most}.")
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
    if body.get("multi_modal_data"):
        raise unsupported("multi_modal_data")
    return {name: value for name, value in body.items() if value is not None}


def served_name(model: object, names: Sequence[str]) -> str:
    """An empty name is the first."""
    if (name := checks.text("model", model) or names[0]) not in names:
        served = f"The served names are {', '.join(names)}; --served-model-name sets them."
        raise HttpError(404, f"The model `{name:.200}` does not exist. {served}", "model")
    return name


def read_options(body: dict[str, Any], kind: type[Options]) -> Options:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)|field `(\w+)`", str(error))
        message = f"Invalid request: {str(error).replace('`$.', '`')}."
        raise RequestError(message, field and (field[1] or field[2])) from None


def read_params(body: Mapping[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
    given = {name: body[name] for name in SAMPLING_FIELDS & body.keys()}
    params = SamplingParams(**{**defaults, **given}, structured_outputs=from_fields(body))
    if body.get("best_of", params.n) not in (1, params.n):
        raise RequestError("best_of is not supported unless it equals n.", "best_of")
    return params
