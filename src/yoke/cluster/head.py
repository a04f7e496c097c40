"""The head's side of several nodes: it admits them, and stands in for each as a host."""

import asyncio
import contextlib
import errno
import hmac
import ipaddress
import logging
import secrets
import socket
from collections.abc import Callable, Mapping
from functools import partial

from yoke.cluster import wire
from yoke.cluster.facts import check_facts
from yoke.cluster.host import Hear, Offer
from yoke.errors import StartError
from yoke.protocol import Command, Failed

logger = logging.getLogger(__name__)


class RemoteHost:
    def __init__(self, line: wire.Line, node: int, offer: Offer) -> None:
        self.offer, self.line = offer, line
        self._node, self._launches = node, 0
        self._ranks: list[int] = []
        self._lost = False

    async def launch(self, ranks: Mapping[int, int | None], hear: Hear) -> None:
        self._ranks, self._hear = list(ranks), hear
        self._launches += 1
        self.line.send(wire.Launch(self._launches, dict(ranks)))
        if self._lost:
            self._report_loss()

    def send(self, command: Command) -> None:
        self.line.send(wire.Deliver(command))

    def halt(self) -> None:
        self._ranks = []
        self.line.send(wire.Halt())

    async def listen(self) -> None:
        self.line.expect(wire.FromNode)
        while (relay := await self.line.receive()) is not None:
            if relay.launch == self._launches and relay.rank in self._ranks:
                self._hear(relay.rank, relay.report)
        self._lost = True
        self._report_loss()

    def _report_loss(self) -> None:
        if self._ranks:
            self._hear(
                self._ranks[0],
                Failed(
                    f"Node {self._node} at {self.line.peer_address} is out of reach.",
                    "rendezvous-unreachable",
                ),
            )


class Head:
    """Nodes may join and leave at any time. `changed` is called when one does."""

    def __init__(self, token: str, facts: dict[str, str], nodes: range, changed: Callable[[], None]) -> None:
        self.hosts: dict[int, RemoteHost] = {}
        self._token, self._facts, self._nodes, self._changed = token, facts, nodes, changed
        self._devices: dict[int, tuple[int | None, int]] = {}  # as each node first offered them

    async def listen(self, address: str, port: int) -> int:
        """Returns the port."""
        try:
            everywhere = is_name_for_loopback(address)
            if everywhere:
                logger.warning(
                    "Worked around gloo-loopback: %s is loopback here, so all interfaces listen.", address
                )
            self._server = await asyncio.start_server(self._serve, None if everywhere else address, port)
        except (OSError, UnicodeError) as error:
            raise StartError(
                f"Cannot listen for nodes on {address}:{port}: {error}. "
                "--master-addr must be an address of the head, and --master-port must be free.",
                "port-in-use" if getattr(error, "errno", 0) == errno.EADDRINUSE else "rendezvous-unreachable",
            ) from None
        return int(self._server.sockets[0].getsockname()[1])

    def close(self, failure: Failed | None) -> None:
        self._server.close()
        for host in self.hosts.values():
            host.line.send(wire.Dismiss(failure))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = wire.Line(reader, writer, wire.NodeGreeting)
        with contextlib.closing(line), contextlib.suppress(asyncio.CancelledError):
            join = await self._admit(line)
            if join is None:
                return
            host = self.hosts[join.node] = RemoteHost(line, join.node, join.offer)
            logger.info("Node %d has joined from %s.", join.node, line.peer_address)
            self._changed()
            await host.listen()
            del self.hosts[join.node]
            self._changed()

    async def _admit(self, line: wire.Line) -> wire.Join | None:
        nonce = secrets.token_bytes(32)
        line.send(wire.Challenge(nonce))
        join: wire.Join | None = await line.greeting()
        if join is None:
            return None
        try:
            await self._check(join, nonce)
        except StartError as refusal:
            logger.warning("Refused a node at %s: %s", line.peer_address, refusal)
            line.send(wire.Dismiss(Failed(f"The head refused this node: {refusal}", refusal.cause)))
            return None
        line.send(wire.Welcome(wire.prove(self._token, "head", join.nonce)))
        return join

    async def _check(self, join: wire.Join, nonce: bytes) -> None:
        refusal = partial(StartError, cause="node-refused")
        if not hmac.compare_digest(join.proof, wire.prove(self._token, "node", nonce)):
            raise refusal(f"its {wire.TOKEN_VARIABLE} is not the head's.")
        check_facts(self._facts, join.facts)
        if join.node not in self._nodes:
            raise refusal(f"--node-rank {join.node} is not among the head's --nnodes.")
        devices = (join.offer.devices, len(join.offer.cards))
        if self._devices.setdefault(join.node, devices) != devices:
            raise refusal("it is back with other --node-devices or cards, which takes a restart of the head.")
        # A node may be back before its old link is seen to be dead.
        for _ in range(4 * (wire.SILENCE_SECONDS + 2)):
            if join.node not in self.hosts:
                return
            holder = self.hosts[join.node].line.peer_address
            await asyncio.sleep(0.25)
        raise refusal(f"--node-rank {join.node} is taken by the node at {holder}.")


def is_name_for_loopback(address: str) -> bool:
    """Many hosts resolve their own name to loopback, while others reach them by it."""
    resolved = ipaddress.ip_address(socket.getaddrinfo(address, None, socket.AF_UNSPEC)[0][4][0])
    return resolved.is_loopback and address not in (str(resolved), "localhost")
