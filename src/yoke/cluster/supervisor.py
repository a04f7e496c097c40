"""Starts a group of workers on the devices that are there, as often as it is asked to."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from yoke.cluster.capacity import HOST_SHARE, Pool, foresee, size_cache, wanted_context
from yoke.cluster.group import Group
from yoke.cluster.host import Offer
from yoke.cluster.plan import Device, cut, make_plan
from yoke.cluster.roster import Roster, name_nodes
from yoke.config import EngineConfig
from yoke.errors import EngineError, StartError
from yoke.model_config import ModelConfig
from yoke.protocol import Allocate, Failed, Load, Loaded, Ready, StepResult
from yoke.shard import Plan

logger = logging.getLogger(__name__)

_STRIKES = 2  # failed starts in a row, after which a device counts as away


class _Layout(NamedTuple):
    slots: list[int]  # by rank, which of the first start's devices it is
    plan: Plan
    sizes: Allocate | None  # known once this layout has loaded


class Supervisor:
    def __init__(
        self,
        config: EngineConfig,
        model: ModelConfig,
        folder: Path,
        hear: Callable[[StepResult | Failed], None],
    ) -> None:
        self._config, self._model, self._hear = config, model, hear
        self._roster = Roster(config, folder)
        self._devices: list[Device] = []
        self._strikes: Counter[int] = Counter()
        self._group: Group | None = None
        self._epoch = 0

    async def start(self) -> tuple[Group, Allocate]:
        config, roster = self._config, self._roster
        wanted = wanted_context(config, self._model)
        await roster.open()
        if missing := await roster.wait_for(roster.nodes, config.join_timeout):
            raise StartError(f"The head waited {config.join_timeout} s for {name_nodes(missing)} in vain.")
        self._devices = spread(config.devices, {node: host.offer for node, host in roster.present().items()})
        self._layout = self._lay_out(list(range(config.devices)))
        group, sizes = await self._launch()
        if sizes.max_model_len < wanted:
            logger.warning(
                "The context is reduced from %d to %d tokens, which is all that the KV cache holds.",
                *(wanted, sizes.max_model_len),
            )
        # Requests are accepted against this context, so every later plan must hold it.
        self._config = replace(config, max_model_len=sizes.max_model_len)
        return group, sizes

    async def restart(self) -> tuple[Group, Allocate]:
        """On the same plan if its devices are back in time, else on the rest if the model fits there."""
        config, roster = self._config, self._roster
        await roster.wait_for(self._layout.plan.nodes, config.rejoin_timeout)
        try:
            self._use([slot for slot in self._present() if self._strikes[slot] < _STRIKES])
        except StartError as error:
            logger.warning("The model does not fit on the devices that are left. %s", error)
            if missing := await roster.wait_for(roster.nodes, config.join_timeout):
                raise EngineError(f"The model does not fit without {name_nodes(missing)}.") from None
            self._use(self._present())
        return await self._launch()

    def close(self, cause: str | None) -> None:
        if self._group:
            self._group.stop()
        self._roster.close(cause)

    def _present(self) -> list[int]:
        hosts = self._roster.present()
        return [slot for slot, device in enumerate(self._devices) if device.node in hosts]

    def _use(self, slots: list[int]) -> None:
        if slots != self._layout.slots:
            self._layout = self._lay_out(slots)
            logger.warning("Going on with a new plan, on %d of %d devices.", len(slots), len(self._devices))

    def _lay_out(self, slots: list[int]) -> _Layout:
        config, devices = self._config, [self._devices[slot] for slot in slots]
        if not devices:
            raise StartError("There are none.")
        shares = config.shares if len(devices) == config.devices else None
        plan = make_plan(self._model, devices, min(config.pipeline_parallel_size, len(devices)), shares)
        size_cache(config, self._model, foresee(config, self._model, plan, devices), HOST_SHARE)
        return _Layout(slots, plan, None)

    async def _launch(self) -> tuple[Group, Allocate]:
        slots, plan, sizes = self._layout
        self._epoch += 1
        load = Load(self._config, self._model, plan, staged=True)
        group = self._group = Group(self._epoch, load, self._roster.present(), self._hear)
        try:
            loaded = await group.load()
            _check_all_was_read(loaded)
            sizes = sizes or size_cache(self._config, self._model, _measured(plan, loaded), HOST_SHARE)
            self._describe(plan, sizes, await group.allocate(sizes))
        except StartError:
            group.stop()
            if group.culprit is not None:
                self._strikes[slots[group.culprit]] += 1
            raise
        self._layout = _Layout(slots, plan, sizes)
        for slot in slots:
            del self._strikes[slot]
        return group, sizes

    def _describe(self, plan: Plan, sizes: Allocate, workers: Sequence[Ready]) -> None:
        for rank, (worker, shard) in enumerate(zip(workers, plan.shards, strict=True)):
            logger.info(
                "Worker %d (node %d, pid %d): %s, layers %s, heads %s.",
                *(rank, plan.nodes[rank], worker.pid, worker.backend, shard.layers, shard.heads),
            )
        tokens = sizes.blocks * self._config.block_size
        logger.info("The KV cache holds %d tokens, and the context is %d.", tokens, sizes.max_model_len)


def spread(count: int, offers: Mapping[int, Offer]) -> list[Device]:
    """The nodes' devices. Those that name no number get one each, and share the rest by their cores."""
    counts = {node: offer.devices or 1 for node, offer in offers.items()}
    open_nodes = [node for node, offer in offers.items() if offer.devices is None]
    rest = count - sum(counts.values())
    if rest < 0 or (rest and not open_nodes):
        raise StartError(f"-tp times -pp is {count}, but by --node-devices the nodes have {count - rest}.")
    if open_nodes:
        for node, more in zip(
            open_nodes, cut(rest, [offers[node].cores for node in open_nodes]), strict=True
        ):
            counts[node] += len(more)
    return [Device(node, offers[node].memory // counts[node]) for node in offers for _ in range(counts[node])]


def _measured(plan: Plan, loaded: Sequence[Loaded]) -> list[Pool]:
    """The last of a host's workers to load has seen what all of them left."""
    hosts = ([loaded[rank] for rank in plan.ranks_on(node)] for node in set(plan.nodes))
    return [
        Pool(min(each.free_bytes for each in host), [each.token_bytes for each in host]) for host in hosts
    ]


def _check_all_was_read(loaded: Sequence[Loaded]) -> None:
    if unread := sorted(set.intersection(*(set(each.unread) for each in loaded))):
        more = f" and {len(unread) - 5} more" if len(unread) > 5 else ""
        raise StartError(
            f"The checkpoint has tensors that the model does not use: {', '.join(unread[:5])}{more}."
        )
