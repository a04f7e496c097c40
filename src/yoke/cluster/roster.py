"""The hosts that are there to run workers: this one, nodes that dial in, or nodes that Ray starts."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection
from ipaddress import ip_address
from pathlib import Path

from yoke.cluster import ray_launcher, wire
from yoke.cluster.facts import gather_facts
from yoke.cluster.head import Head
from yoke.cluster.host import Host, LocalHost
from yoke.config import EngineConfig
from yoke.doctor.cards import Card
from yoke.errors import StartError
from yoke.protocol import Failed
from yoke.shard import Plan

logger = logging.getLogger(__name__)

_REMINDER_SECONDS = 30


class Roster:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.nodes = range(config.nnodes)
        self._config, self._folder = config, folder
        self._local: LocalHost | None = None
        self._head: Head | None = None
        self._ray: ray_launcher.Placement | None = None
        self._changed = asyncio.Event()

    async def open(self) -> None:
        config = self._config
        if config.node_rank:
            raise StartError("Only node 0 takes requests. Start the others with `yoke serve --headless`.")
        self._ray = await ray_launcher.place(config)
        if self._ray:
            self.nodes = self._ray.nodes
            port = await self._listen(self._ray.token, self.nodes, self._ray.address, 0)
            self._ray.start_nodes(self._folder, port, self._changed.set)
            return
        self._local = LocalHost(config, self._folder)
        if config.nnodes > 1:
            await self._listen(wire.read_token(), self.nodes[1:], config.master_addr, config.master_port)

    def present(self) -> dict[int, Host]:
        remote = dict(sorted(self._head.hosts.items())) if self._head else {}
        if self._local is None:
            return {**remote}
        self._local.address = next((host.line.own_address for host in remote.values()), "127.0.0.1")
        return {0: self._local, **remote}

    def local_cards(self, plan: Plan, rank: int | None) -> list[Card]:
        """The cards that the plan uses on this host, if `rank` is here."""
        if self._local is None or rank is None or plan.nodes[rank]:
            return []
        used = {plan.cards[rank] for rank in plan.ranks_on(0)}
        return [card for index, card in enumerate(self._local.offer.cards) if index in used]

    def check_addresses(self) -> None:
        """Workers are reached at the address by which their node reached the head."""
        hosts = self._head.hosts if self._head else {}
        inward = [node for node, host in hosts.items() if ip_address(host.line.peer_address).is_loopback]
        if 0 < len(inward) < len(hosts):
            raise StartError(
                f"The head is reached over loopback by {name_nodes(inward)}, where the others cannot follow.",
                "wrong-interface",
            )

    async def wait_for(self, nodes: Collection[int], seconds: float) -> list[int]:
        """Returns those that are still missing when the time is up."""
        deadline, reminder = time.monotonic() + seconds, 0.0
        while (missing := sorted(set(nodes) - set(self.present()))) and (now := time.monotonic()) < deadline:
            if self._ray:
                self._ray.check()
            if now >= reminder:
                logger.info("Waiting up to %.0f s for %s.", deadline - now, name_nodes(missing))
                reminder = now + _REMINDER_SECONDS
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), min(deadline, reminder) - now)
        return missing

    def close(self, failure: Failed | None) -> None:
        if self._head:
            self._head.close(failure)
        if self._ray:
            self._ray.close()

    async def _listen(self, token: str, nodes: range, address: str, port: int) -> int:
        head = Head(token, gather_facts(self._config, self._folder, defaults=True), nodes, self._changed.set)
        port = await head.listen(address, port)
        self._head = head
        return port


def name_nodes(nodes: list[int]) -> str:
    return f"node{'s' * (len(nodes) > 1)} {', '.join(map(str, nodes))}"
