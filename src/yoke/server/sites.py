"""Keeps other sites' pages, open in a visitor's browser, from using a server that has no key."""

import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from yoke.server.errors import error_response
from yoke.server.settings import ServerConfig

_HOST = re.compile(r"(?P<name>.*?)\.?(?::(?P<port>\d{0,5}))?")
# What no stranger can register: an address, a name with no dot, and the reserved endings.
_PRIVATE_NAME = re.compile(r"[\d.]+|\[.*\]|[^.]*|.*\.(localhost|local|internal)")


class RefuseOtherSites:
    """CORS only hides a reply. It lets through the two kinds of request that are refused here."""

    def __init__(self, app: ASGIApp, settings: ServerConfig, loopback_port: int | None) -> None:
        """`loopback_port` is set if the server speaks plain HTTP to this machine alone."""
        self._app = app
        self._origins = settings.origins
        self._own_name = (settings.host or "").lower()
        self._port = loopback_port

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        refusal = self._rebound(headers.get("host", "").lower()) or self._unasked(scope["method"], headers)
        await (error_response(403, refusal) if refusal else self._app)(scope, receive, send)

    def _rebound(self, host: str) -> str | None:
        """A site can point its own name at loopback. A browser then names this port, and a proxy its own."""
        if self._port is None or not (parts := _HOST.fullmatch(host)):
            return None
        name, port = parts["name"], int(parts["port"] or 80)
        if port != self._port or name == self._own_name or _PRIVATE_NAME.fullmatch(name):
            return None
        if f"http://{host}" in self._origins:
            return None
        return (
            f"This server has no API key, so it does not answer to the name {name:.200}. "
            f"Start it with --api-key, or with --allowed-origins http://{host:.200}."
        )

    def _unasked(self, method: str, headers: Headers) -> str | None:
        """A browser asks the server before it posts JSON for another site, but posts a form unasked."""
        origin = headers.get("origin")
        if method != "POST" or origin is None or origin in self._origins or "*" in self._origins:
            return None
        if headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json":
            return None
        return "A web page must send `Content-Type: application/json`, or be listed in --allowed-origins."
