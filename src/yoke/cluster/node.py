"""A node other than the head. It runs workers as the head asks, and keeps no state of its own."""

import asyncio
import contextlib
import hmac
import logging
import secrets
import socket
import time
from functools import partial

from yoke.cluster import wire
from yoke.cluster.facts import gather_facts
from yoke.cluster.head import is_name_for_loopback
from yoke.cluster.host import LocalHost
from yoke.config import EngineConfig
from yoke.errors import EngineError, StartError
from yoke.hub import locate
from yoke.protocol import Failed, Report

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 3
_REMINDER_SECONDS = 30


def serve_node(config: EngineConfig, node: int, token: str, cores: int | None = None) -> None:
    """Returns when the head shuts down. A lost head is dialled again."""
    asyncio.run(_Node(config, node, token, cores).run())


class _Node:
    def __init__(self, config: EngineConfig, node: int, token: str, cores: int | None) -> None:
        folder = locate(config)
        self._config, self._node, self._token = config, node, token
        self._facts = gather_facts(config, folder, defaults=False)
        self._host = LocalHost(config, folder, cores)
        self._head = f"{config.master_addr}:{config.master_port}"

    async def run(self) -> None:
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

    async def _obey(self, line: wire.Line) -> wire.Dismiss | None:
        while True:
            match order := await line.receive():
                case wire.Deliver(command):
                    self._host.send(command)
                case wire.Launch(number, ranks):
                    await self._host.launch(ranks, partial(_relay, line, number))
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
        line = wire.Line(*await asyncio.wait_for(connecting, _CONNECT_SECONDS), wire.FromHead)
        try:
            challenge = await line.receive(wire.GREETING_BYTES)
            if isinstance(challenge, wire.Challenge):
                proof = wire.prove(self._token, "node", challenge.nonce)
                line.send(wire.Join(proof, nonce, self._node, self._facts, self._host.offer))
                match await line.receive(wire.GREETING_BYTES):
                    case wire.Welcome(proof) if hmac.compare_digest(
                        proof, wire.prove(self._token, "head", nonce)
                    ):
                        return line
                    case wire.Welcome():
                        raise StartError(
                            f"The server at {self._head} does not know {wire.TOKEN_VARIABLE}.", "node-refused"
                        )
                    case wire.Dismiss(Failed(message, cause)):
                        raise StartError(message, cause or "node-refused")
            raise ConnectionAbortedError("what answers there is not Yoke's head")
        except BaseException:
            line.close()
            raise


def _relay(line: wire.Line, launch: int, rank: int, report: Report) -> None:
    line.send(wire.Relay(launch, rank, report))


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
