"""The API key."""

import os
from collections.abc import Iterable
from hashlib import sha256
from hmac import compare_digest

from starlette.types import ASGIApp, Receive, Scope, Send

from yoke.server.errors import error_response


class RequireKey:
    """Guards every path that is not listed as open, whether or not a route exists for it."""

    def __init__(self, app: ASGIApp, keys: Iterable[str], open_paths: Iterable[str]) -> None:
        self._app = app
        self._open_paths = frozenset(open_paths)
        # Digests have one length, so the time taken reveals nothing of a key's length either.
        self._digests = [sha256(os.fsencode(key.strip())).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in self._open_paths and not self._has_key(scope):
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
            app = error_response(401, message, headers={"www-authenticate": "Bearer"})
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        digests = [sha256(key.strip()).digest() for key in offered]
        return sum(compare_digest(digest, known) for digest in digests for known in self._digests) > 0
