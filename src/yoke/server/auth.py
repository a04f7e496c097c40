"""The API key."""

import os
from collections.abc import Iterable
from hashlib import sha256
from hmac import compare_digest

from starlette.types import ASGIApp, Receive, Scope, Send

from yoke.server.errors import error_response

_OPEN_PATHS = ("/health",)


class RequireKey:
    """Guards every path that is not listed as open, whether or not a route exists for it."""

    def __init__(self, app: ASGIApp, keys: Iterable[str]) -> None:
        self._app = app
        # Digests have one length, so the time taken reveals nothing of a key's length either.
        self._digests = [sha256(os.fsencode(key.strip())).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in _OPEN_PATHS and not self._has_key(scope):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            app = error_response(401, message, headers={"www-authenticate": "Bearer"})
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        digest = sha256(key.strip()).digest()
        matches = sum(compare_digest(digest, known) for known in self._digests)
        return scheme.lower() == b"bearer" and matches > 0
