"""A node other than the head. It runs workers as the head asks, and keeps no state of its own."""

import asyncio
import contextlib
import hmac
import logging
import math
import secrets
import signal
import socket
import time
from collections.abc import Callable
from functools import partial

from yoke.cluster import wire
from yoke.cluster.facts import gather_facts
from yoke.cluster.head import is_name_for_loopback
from yoke.cluster.host import LocalHost
from yoke.config import EngineConfig
from yoke.errors import EngineError, StartError
from yoke.hub import locate
from yoke.protocol import Failed, Heartbeat, Report

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 3
_IDLE_SECONDS = 2
_REMINDER_SECONDS = 30


def serve_node(
    config: EngineConfig,
    node: int,
    token: str,
    cores: int | None = None,
    *,
    drain_seconds: float | None = None,
) -> None:
    """Returns when the head shuts down. A lost head is dialled again.

    With `drain_seconds`, SIGTERM ends the node once its workers are idle, or after that long.
    """
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_Node(config, node, token, cores).run(drain_seconds))


class _Node:
    def __init__(self, config: EngineConfig, node: int, token: str, cores: int | None) -> None:
        folder = locate(config)
        self._config, self._node, self._token = config, node, token
        self._facts = gather_facts(config, folder, defaults=False)
        self._host = LocalHost(config, folder, cores)
        self._head = f"{config.master_addr}:{config.master_port}"
        self._progress: dict[int, int] = {}
        self._active = -math.inf  # when the workers last had work

    async def run(self, drain_seconds: float | None) -> None:
        if drain_seconds is not None:
            stop = asyncio.current_task().cancel  # type: ignore[union-attr]
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._drain, drain_seconds, stop)
        while True:
            with contextlib.closing(await self._dial()) as line:
                self._host.address = line.own_address
                logger.info("Joined the head at %s from %s.", self._head, line.own_address)
                try:
                    dismissal = await self._obey(line)
                finally:
                    self._host.halt()
            if dismissal is None:
                logger.warning("Lost the head at %s.", self._head)
            elif failure := dismissal.failure:
                raise EngineError(f"The head has failed: {failure.message}", failure.cause)
            else:
                return

    def _drain(self, seconds: float, stop: Callable[[], object]) -> None:
        """The head may be finishing its streams, which it cannot do without this node."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, stop)
        loop.call_later(seconds, stop)

        def look() -> None:
            stop() if time.monotonic() - self._active > _IDLE_SECONDS else loop.call_later(0.25, look)

        look()

    def _relay(self, line: wire.Line, launch: int, rank: int, report: Report) -> None:
        if isinstance(report, Heartbeat) and self._progress.get(rank) != report.progress:
            self._progress[rank], self._active = report.progress, time.monotonic()
        line.send(wire.Relay(launch, rank, report))

    async def _obey(self, line: wire.Line) -> wire.Dismiss | None:
        line.expect(wire.FromHead)
        while True:
            match order := await line.receive():
                case wire.Deliver(command):
                    self._active = time.monotonic()
                    self._host.send(command)
                case wire.Launch(number, ranks):
                    await self._host.launch(ranks, partial(self._relay, line, number))
                case wire.Halt():
                    self._host.halt()
                case _:
                    return order if isinstance(order, wire.Dismiss) else None

    async def _dial(self) -> wire.Line:
        deadline, reminder = time.monotonic() + self._config.join_timeout, 0.0
        while True:
            try:
                return await self._join()
            except OSError as error:
                obstacle = _obstacle(error, self._config.master_addr)
            if time.monotonic() > deadline:
                raise StartError(
                    f"Cannot reach the head at {self._head} in {self._config.join_timeout} s: {obstacle}.",
                    "rendezvous-unreachable",
                )
            if time.monotonic() > reminder:
                logger.info("Waiting for the head at %s: %s.", self._head, obstacle)
                reminder = time.monotonic() + _REMINDER_SECONDS
            await asyncio.sleep(0.5)

    async def _join(self) -> wire.Line:
        config, nonce = self._config, secrets.token_bytes(32)
        connecting = asyncio.open_connection(config.master_addr, config.master_port)
        line = wire.Line(*await asyncio.wait_for(connecting, _CONNECT_SECONDS), wire.HeadGreeting)
        try:
            challenge = await line.greeting()
            if isinstance(challenge, wire.Challenge):
                proof = wire.prove(self._token, "node", challenge.nonce)
                line.send(wire.Join(proof, nonce, self._node, self._facts, self._host.offer))
                match await line.greeting():
                    case wire.Welcome(proof) if hmac.compare_digest(
                        proof, wire.prove(self._token, "head", nonce)
                    ):
                        return line
                    case wire.Welcome():
                        raise StartError(
                            f"The server at {self._head} does not know {wire.TOKEN_VARIABLE}.", "node-refused"
                        )
                    case wire.Dismiss(Failed(message, cause)):
                        # Whoever sent it has proved nothing, and must not drive the terminal.
                        raise StartError("".join(filter(str.isprintable, message)), cause or "node-refused")
            raise ConnectionAbortedError("what answers there is not Yoke's head")
        except BaseException:
            line.close()
            raise


def _obstacle(error: OSError, head: str) -> str:
    match error:
        case socket.gaierror():
            return "its name does not resolve"
        case ConnectionRefusedError() if is_name_for_loopback(head):
            return f"nothing listens on that port, and {head} resolves to this host's own loopback"
        case ConnectionRefusedError():
            return "nothing listens on that port"
        case TimeoutError():
            return "nothing answers, so a firewall may be dropping the packets"
    return str(error)
