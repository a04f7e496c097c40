"""The running server: it waits for the engine, for signals and for failure, and never polls."""

import asyncio
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
import uvloop

from yoke.errors import YokeError
from yoke.frontend.async_frontend import AsyncFrontend
from yoke.server.app import build_app
from yoke.server.connection import Connection
from yoke.server.listener import Listener
from yoke.server.settings import ServerConfig

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0  # for clients to read their last event once the engine has stopped
_IDLE_CONNECTION_SECONDS = 75  # longer than clients and proxies keep theirs, so that they close first


class Server(uvicorn.Server):
    def __init__(self, frontend: AsyncFrontend, settings: ServerConfig, listener: Listener) -> None:
        super().__init__(
            uvicorn.Config(
                build_app(frontend, settings, listener.loopback_port),
                http=Connection,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            )
        )
        self.config.load()
        self.config.ssl = listener.tls
        self._frontend = frontend
        self._settings = settings
        self._listener = listener
        self._stopping = asyncio.Event()
        self._failure: YokeError | None = None

    def run_until_stopped(self) -> None:
        self._listener.listen()
        uvloop.run(self.serve([self._listener.socket]))
        if self._failure:
            raise self._failure

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGTERM, self._drain)
        try:
            yield
        finally:
            for number, handler in earlier.items():
                loop.remove_signal_handler(number)
                signal.signal(number, handler)

    async def main_loop(self) -> None:
        """Replaces uvicorn's ten ticks a second. After it, uvicorn waits for the open connections."""
        self._watcher = asyncio.create_task(self._watch_engine())
        await self._stopping.wait()

    async def _watch_engine(self) -> None:
        frontend = self._frontend
        try:
            await asyncio.to_thread(frontend.wait_ready)
            logger.info("Serving %s at %s", frontend.config.model, self._listener.url)
            for note in _notes(self._settings, self._listener):
                logger.info(note)
            await frontend.wait_failed()
            self._failure = frontend.engine.failure
        except YokeError as error:
            if not self._stopping.is_set():  # otherwise a signal cut the start short
                self._failure = error
        self._stop()

    def _drain(self) -> None:
        if self._stopping.is_set() or self._frontend.health == "starting":
            self._stop()
            return
        logger.info("Stopping. Open requests have %g s to finish.", self._settings.shutdown_timeout)
        self._stopping.set()
        asyncio.get_running_loop().call_later(self._settings.shutdown_timeout, self._stop)

    def _stop(self) -> None:
        self._stopping.set()
        self._frontend.engine.close()  # every open request now ends with an error
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _notes(settings: ServerConfig, listener: Listener) -> Iterator[str]:
    """What would surprise someone who comes from vLLM, or who has opened the server to a network."""
    if settings.host is None and not settings.uds:
        yield "Only this machine can connect. Add --host 0.0.0.0 to let others in, as vLLM does by default."
    if settings.api_key:
        yield "Unlike in vLLM, /metrics and the other routes outside /v1 need the API key. /health does not."
    elif listener.public and settings.ssl_cert_reqs != 2:
        yield "There is no --api-key, so anyone who can reach this port can use the model."
    if settings.ssl_ca_certs and not settings.ssl_cert_reqs:
        yield "--ssl-ca-certs checks no client's certificate unless --ssl-cert-reqs is 1 or 2."
