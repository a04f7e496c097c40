"""`--root-path`."""

from starlette.types import ASGIApp, Receive, Scope, Send


class StripPrefix:
    """Gives a route one path, whether or not a proxy took the prefix off or a client put a slash after."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = f"{prefix}/"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = "/" + f"{scope['path']}/".removeprefix(self._prefix).strip("/")
        await self._app(scope, receive, send)
