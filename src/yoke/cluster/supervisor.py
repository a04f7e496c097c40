"""Starts a group of workers on the devices that are there, as often as it is asked to."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from yoke.cluster.capacity import foresee, measured, size_cache, wanted_context
from yoke.cluster.devices import spread
from yoke.cluster.group import Group
from yoke.cluster.plan import Device, make_plan
from yoke.cluster.roster import Roster, name_nodes
from yoke.config import EngineConfig
from yoke.doctor.cards import find_spoiler
from yoke.doctor.files import check_weight_files
from yoke.errors import EngineError, StartError, YokeError
from yoke.model_config import ModelConfig
from yoke.protocol import Allocate, Failed, Load, Loaded, Ready, StepResult, Timing
from yoke.shard import Plan
from yoke.workarounds import OWN_CARD, STAGED, WORKAROUNDS, next_rung

logger = logging.getLogger(__name__)

_HOST_STEP, _CARD_STEP = 512, 8192  # tokens: a few hundred milliseconds of either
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
        *,
        measure: bool = False,
    ) -> None:
        self.devices: list[Device] = []  # of the first start
        self.workarounds: dict[str, str] = {}  # each with the cause that it answers
        self.timings: list[Timing] = []  # of the first stage's sums, with `measure`
        self.workers: tuple[Group, list[Ready]] | None = None  # of the last start that succeeded
        self._measure = measure
        self._config, self._model, self._hear = config, model, hear
        self._folder = folder
        self._roster = Roster(config, folder)
        self._strikes: Counter[int] = Counter()
        self._group: Group | None = None
        self._epoch = 0

    async def start(self) -> tuple[Group, Allocate]:
        config, roster = self._config, self._roster
        wanted = wanted_context(config, self._model)
        if config.load_format != "dummy":
            check_weight_files(self._folder)
        await roster.open()
        if missing := await roster.wait_for(roster.nodes, config.join_timeout):
            raise StartError(
                f"The head waited {config.join_timeout} s for {name_nodes(missing)} in vain.",
                "rendezvous-unreachable",
            )
        self.devices = spread(config.devices, {node: host.offer for node, host in roster.present().items()})
        roster.check_addresses()
        config = self._config = _suited(config, self.devices[0])
        self._layout = self._lay_out(list(range(config.devices)))
        if self.devices[0].card is not None and len(self._layout.plan.sharers()) < config.devices:
            self.workarounds[STAGED] = "duplicate-gpu"
            logger.warning("Workers share a card, which NCCL refuses, so %s.", WORKAROUNDS[STAGED].change)
        elif self.devices[0].card is not None and not self.devices[0].total:
            self.workarounds[STAGED] = "no-gpu-visible"  # Triton's interpreter
        group, sizes = await self._launch()
        if sizes.max_model_len < wanted:
            logger.warning(
                "The context is reduced from %d to %d tokens, which is all that the KV cache holds.",
                *(wanted, sizes.max_model_len),
            )
        # Requests are accepted against this context, so every later plan must hold it.
        self._config = replace(config, max_model_len=sizes.max_model_len)
        return group, sizes

    async def rehearse(self) -> None:
        """Start, and stop again."""
        failure = None
        try:
            await self.start()
        except YokeError as error:
            failure = Failed.of(error)
            raise
        finally:
            self.close(failure)

    async def restart(self) -> tuple[Group, Allocate]:
        """On the same plan if its devices are back in time, else on the rest if the model fits there."""
        config, roster = self._config, self._roster
        await roster.wait_for(self._layout.plan.nodes, config.rejoin_timeout)
        try:
            present = self._present()
            self._use([slot for slot in present if self._strikes[slot] < _STRIKES] or present)
        except StartError as error:
            logger.warning("The model does not fit on the devices that are left. %s", error)
            if missing := await roster.wait_for(roster.nodes, config.join_timeout):
                raise EngineError(
                    f"The model does not fit without {name_nodes(missing)}.", error.cause
                ) from None
            self._use(self._present())
        return await self._launch()

    def close(self, failure: Failed | None) -> None:
        if self._group:
            self._group.stop()
        self._roster.close(failure)

    def _present(self) -> list[int]:
        hosts = self._roster.present()
        return [slot for slot, device in enumerate(self.devices) if device.node in hosts]

    def _use(self, slots: list[int]) -> None:
        if slots != self._layout.slots:
            self._layout = self._lay_out(slots)
            logger.warning("Going on with a new plan, on %d of %d devices.", len(slots), len(self.devices))

    def _lay_out(self, slots: list[int]) -> _Layout:
        config, devices = self._config, [self.devices[slot] for slot in slots]
        if not devices:
            raise StartError("There are none.", "too-few-gpus")
        shares = config.shares if len(devices) == config.devices else None
        plan = make_plan(self._model, devices, min(config.pipeline_parallel_size, len(devices)), shares)
        size_cache(config, self._model, foresee(config, self._model, plan, devices))
        return _Layout(slots, plan, None)

    async def _launch(self) -> tuple[Group, Allocate]:
        slots, plan, sizes = self._layout
        try:
            group = await self._prove(plan)
            loaded = await group.load()
            _check_all_was_read(loaded)
            sizes = sizes or size_cache(self._config, self._model, measured(plan, loaded))
            self.workers = group, await group.allocate(sizes)
            self._describe(plan, sizes, self.workers[1])
        except StartError:
            assert self._group
            self._group.stop()
            if self._group.culprit is not None:
                self._strikes[slots[self._group.culprit]] += 1
            raise
        self._layout = _Layout(slots, plan, sizes)
        self._strikes.clear()  # a device that was left out gets another chance at the next restart
        return group, sizes

    async def _prove(self, plan: Plan) -> Group:
        """Step down the ladder until the pre-flight passes. NCCL reads its settings once, so each try
        has fresh processes. Restarts keep the rungs that were taken.
        """
        while True:
            self._epoch += 1
            load = Load(self._config, self._model, plan, list(self.workarounds), self._measure)
            group = self._group = Group(self._epoch, load, self._roster.present(), self._hear)
            try:
                self.timings = (await group.prove())[0].timings
                return group
            except StartError as error:
                message = " ".join(str(error).split())
                rung = next_rung(error.cause, self.workarounds, nccl=group.uses_nccl)
                if rung is None:
                    raise
                if rung == OWN_CARD and (cards := self._roster.local_cards(plan, group.culprit)):
                    logger.info("%s Trying the cards one by one.", message)
                    message += f" {await find_spoiler(cards)}"
                self.workarounds[rung] = error.cause
                logger.warning(
                    "Worked around %s: %s. The cost: %s. What failed: %s",
                    *(error.cause, WORKAROUNDS[rung].change, WORKAROUNDS[rung].cost, message),
                )

    def _describe(self, plan: Plan, sizes: Allocate, workers: Sequence[Ready]) -> None:
        for rank, (worker, shard) in enumerate(zip(workers, plan.shards, strict=True)):
            logger.info(
                "Worker %d (node %d, pid %d): %s, layers %s, heads %s.",
                *(rank, plan.nodes[rank], worker.pid, worker.backend, shard.layers, shard.heads),
            )
        tokens = sizes.blocks * self._config.block_size
        logger.info("The KV cache holds %d tokens, and the context is %d.", tokens, sizes.max_model_len)


def _suited(config: EngineConfig, device: Device) -> EngineConfig:
    """The settings that depend on the kind of device."""
    if device.card is None and config.dtype in ("float16", "half"):
        logger.warning("The CPU has no float16 kernels, so --dtype %s runs as auto.", config.dtype)
    tokens = config.max_num_batched_tokens or (_CARD_STEP if device.total else _HOST_STEP)
    return replace(config, max_num_batched_tokens=tokens)


def _check_all_was_read(loaded: Sequence[Loaded]) -> None:
    if unread := sorted(set.intersection(*(set(each.unread) for each in loaded))):
        more = f" and {len(unread) - 5} more" if len(unread) > 5 else ""
        raise StartError(
            f"The checkpoint has tensors that the model does not use: {', '.join(unread[:5])}{more}.",
            "model-unsupported",
        )
