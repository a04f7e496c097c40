"""`yoke serve` from launch to the event loop, in the order that starts soonest."""

import gc
from contextlib import closing

from yoke.config import EngineConfig
from yoke.frontend.async_frontend import AsyncFrontend
from yoke.server.listener import Listener
from yoke.server.settings import ServerConfig


def serve(config: EngineConfig, settings: ServerConfig) -> None:
    """Returns after a signal. Raises if the engine cannot start, or fails later."""
    with closing(Listener(settings)) as listener:
        frontend = AsyncFrontend(config)
        with closing(frontend.engine):
            from yoke.server.lifecycle import Server  # the HTTP stack is imported while the workers load

            gc.freeze()  # full collections would otherwise walk every imported module, mid-stream
            Server(frontend, settings, listener).run_until_stopped()
