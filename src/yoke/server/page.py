"""The page's files. They hold nothing of the server's state, so they need no key."""

from functools import partial
from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'self'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_routes(prefix: str) -> list[Route]:
    routes = []
    for file in (file for suffix in _TYPES for file in _FOLDER.glob(f"*{suffix}")):
        path, text = f"/static/{file.name}", file.read_text(encoding="utf-8")
        if file.name == "index.html":
            # The page's links are relative, and a browser may ask for the prefix with no slash after it.
            base = quote(prefix or ".")
            path, text = "/", text.replace('<base href="./"', f'<base href="{base}/"')
        routes.append(Route(path, partial(_send, text.encode(), _TYPES[file.suffix])))
    return routes


async def _send(content: bytes, kind: str, request: Request) -> Response:
    return Response(content, headers=_HEADERS, media_type=kind)
