"""All that passes between the head and another node.

    Challenge ->         <- Join
    Welcome ->                         (or Dismiss, with the cause)
    Launch, Deliver ->   <- Relay      (until Halt, and again for each epoch)
    Dismiss ->

The head can ask a node only to start Yoke's own workers on the node's own checkpoint.
"""

import asyncio
import hmac
import os
from typing import Any

import msgspec

from yoke.cluster.channel import Channel
from yoke.cluster.host import Offer
from yoke.errors import StartError
from yoke.protocol import Command, Failed, Report

TOKEN_VARIABLE = "YOKE_CLUSTER_TOKEN"
_GREETING_BYTES = 1 << 16  # of a message from a peer that has not proved itself
SILENCE_SECONDS = 10  # after which a link counts as cut


class Challenge(msgspec.Struct, tag=True):
    nonce: bytes


class Join(msgspec.Struct, tag=True):
    proof: bytes
    nonce: bytes
    node: int
    facts: dict[str, str]  # what must match the head's, by the name that a user knows it by
    offer: Offer


class Welcome(msgspec.Struct, tag=True):
    proof: bytes


class Dismiss(msgspec.Struct, tag=True):
    failure: Failed | None  # None when the head has simply shut down


class Launch(msgspec.Struct, tag=True):
    number: int
    ranks: dict[int, int | None]  # with their cards


class Deliver(msgspec.Struct, tag=True):
    command: Command


class Halt(msgspec.Struct, tag=True):
    pass


class Relay(msgspec.Struct, tag=True):
    launch: int
    rank: int
    report: Report


class Ping(msgspec.Struct, tag=True):
    pass


# Before the other side has proved itself, and after.
HeadGreeting, FromHead = Challenge | Welcome | Dismiss | Ping, Launch | Deliver | Halt | Dismiss | Ping
NodeGreeting, FromNode = Join | Ping, Relay | Ping


def read_token() -> str:
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    raise StartError(
        f"Several nodes need a shared secret. Set {TOKEN_VARIABLE} to the same value on each, "
        "such as the output of `openssl rand -hex 16`.",
        "node-refused",
    )


def prove(token: str, role: str, nonce: bytes) -> bytes:
    """Each side proves that it has the token. The role keeps one proof from serving as the other."""
    return hmac.digest(os.fsencode(token), role.encode() + nonce, "sha256")


class Line(Channel):
    """A channel over a network, where a cut link gives no sign but silence."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, greeting: Any) -> None:
        super().__init__(reader, writer, greeting)
        self.expect(greeting, _GREETING_BYTES)
        # The kernel chose this address by its route to the other side.
        self.own_address: str = writer.get_extra_info("sockname")[0]
        self.peer_address: str = (writer.get_extra_info("peername") or ["an unknown address"])[0]
        self._silence = 0
        self._pulse = asyncio.create_task(self._keep_pulse())

    async def greeting(self) -> Any:
        """The next message of the handshake, or None. A stranger cannot draw it out with pings."""
        try:
            # A head may take one silence to find that a node's old line is dead.
            return await asyncio.wait_for(self.receive(), 2 * SILENCE_SECONDS)
        except TimeoutError:
            return None

    async def receive(self) -> Any:
        while True:
            message = await super().receive()
            self._silence = 0
            if not isinstance(message, Ping):
                return message

    def close(self) -> None:
        self._pulse.cancel()
        super().close()

    async def _keep_pulse(self) -> None:
        # Counting wake-ups, and not reading a clock, means that a pause of this process is no silence.
        while self._silence <= SILENCE_SECONDS:
            await asyncio.sleep(1)
            self._silence += 1
            self.send(Ping())
        super().close()
