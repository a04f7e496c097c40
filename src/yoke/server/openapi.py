"""GET /openapi.json, from the routes' table and the types that their bodies are read with."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp

from yoke.frontend.params import SamplingParams
from yoke.server.body import SAMPLING_FIELDS
from yoke.server.reply import Json
from yoke.version import __version__

_REFERENCES = "#/components/schemas/"
_ERROR = {
    "description": "A failure.",
    "content": {
        "application/json": {
            "schema": {
                "type": "object",
                "required": ["error"],
                "properties": {"error": {"type": "object", "required": ["message", "type"]}},
            }
        }
    },
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "anthropic": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    handler: Callable[[Request], Awaitable[ASGIApp]]
    body: type[msgspec.Struct] | None = None
    sampling: bool = False  # the body may also hold the fields of `SamplingParams`
    types: tuple[str, ...] = ("application/json",)  # of a successful response
    needs_key: bool = True
    also_post: bool = False

    @property
    def methods(self) -> list[str]:
        return ["POST"] if self.body else ["GET", "POST"] if self.also_post else ["GET"]


def openapi(endpoints: Sequence[Endpoint], prefix: str, keyed: bool) -> Json:
    kinds = [SamplingParams, *(endpoint.body for endpoint in endpoints if endpoint.body)]
    references, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCES + "{name}")
    bodies = {
        kind: schemas[reference["$ref"].removeprefix(_REFERENCES)]
        for kind, reference in zip(kinds, references, strict=True)
    }
    # Their defaults depend on the route and the checkpoint.
    sampling = {
        name: {key: value for key, value in schema.items() if key != "default"}
        for name, schema in bodies[SamplingParams]["properties"].items()
        if name in {*SAMPLING_FIELDS, "structured_outputs"}
    }
    paths = {}
    for endpoint in endpoints:
        operation = _operation(endpoint, keyed)
        if endpoint.body:
            schema = bodies[endpoint.body]
            if endpoint.sampling:
                schema = schema | {"properties": sampling | schema["properties"]}
            content = {"application/json": {"schema": _with_nulls(schema)}}
            operation["requestBody"] = {"required": True, "content": content}
        paths[endpoint.path.replace(":path", "")] = {method.lower(): operation for method in endpoint.methods}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Yoke", "version": __version__},
        "servers": [{"url": prefix or "/"}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
    }


def _with_nulls(body: Json) -> Json:
    """A field that is null counts as left out."""
    null = {"type": "null"}
    optional = {
        name: {"anyOf": [schema, null]}
        for name, schema in body["properties"].items()
        if name not in body["required"] and null not in schema.get("anyOf", ())
    }
    return body | {"properties": body["properties"] | optional}


def _operation(endpoint: Endpoint, keyed: bool) -> Json:
    success = {"description": "Success.", "content": {kind: {} for kind in endpoint.types}}
    return {
        "summary": endpoint.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"\{(\w+)", endpoint.path)
        ],
        "responses": {"200": success, "4XX": _ERROR, "5XX": _ERROR},
        "security": [{name: []} for name in _KEYS if keyed and endpoint.needs_key],
    }
