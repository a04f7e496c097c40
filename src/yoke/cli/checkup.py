"""The checks of `yoke doctor`. Each calls what a real start calls, so that the two cannot disagree."""

import asyncio
import os
import resource
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from yoke.causes import CAUSES
from yoke.cluster.capacity import size_text
from yoke.cluster.forecast import forecast
from yoke.cluster.node import serve_node
from yoke.cluster.supervisor import Supervisor
from yoke.cluster.wire import TOKEN_VARIABLE
from yoke.config import EngineConfig
from yoke.doctor.cards import Card, usable_cards
from yoke.doctor.environment import describe_environment
from yoke.doctor.files import check_weight_files
from yoke.doctor.interfaces import check_named_interfaces
from yoke.errors import StartError, YokeError
from yoke.hub import SHAPES, locate
from yoke.model_config import ModelConfig, read_model_config
from yoke.server.listener import Listener
from yoke.server.settings import ServerConfig
from yoke.workarounds import WORKAROUNDS

_STAND_IN = "Tiny"  # the shape that the workers run, with made-up weights
_NCCL_SHM_BYTES = 1 << 30
_FILES = 4096


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    cause: str | None = None
    remedy: str | None = None


class _Concern(StartError):
    """Something that is amiss, but does not stop a start."""


class Checkup:
    def __init__(self, config: EngineConfig, server: ServerConfig, has_model: bool) -> None:
        self.speeds: dict[str, float] | None = None
        self._config, self._server, self._has_model = config, server, has_model
        self._facts = describe_environment()
        self._cards: list[Card] = []
        self._model: ModelConfig | None = None
        self._supervisor: Supervisor | None = None

    def run(self) -> Iterator[Check]:
        head = self._config.node_rank == 0
        yield _attempt("Host", self._host)
        yield (cards := _attempt("Cards", self._find_cards))
        yield _attempt("Shared memory", self._shared_memory)
        yield _attempt("Limits", self._limits)
        yield _attempt("Network", self._network)
        if head:
            yield _attempt("Port", self._port)
        if self._has_model:
            yield _attempt("Checkpoint", self._checkpoint)
        if cards.status != "failed":
            yield _attempt("Collectives", self._lead if head else self._follow)
        if self._supervisor:
            for name, cause in self._supervisor.workarounds.items():
                change, cost = WORKAROUNDS[name].change, WORKAROUNDS[name].cost
                yield Check(
                    "Workaround", "warning", f"{change}; the cost: {cost}", cause, CAUSES[cause].remedy
                )
            if self._model:
                yield _attempt("Memory", self._memory)

    def _host(self) -> str:
        system, processor = self._facts["System"], self._facts["CPU"]
        wsl = " under WSL" * (system["WSL"] == "yes")
        memory = self._facts["Memory"]["RAM"]
        return f"{system['OS']}{wsl}; {processor['Model']}; cores: {processor['Cores']}; {memory}"

    def _find_cards(self) -> str:
        self._cards = usable_cards(self._config)
        listed = "; ".join(f"{card.name}, {size_text(card.free)} free" for card in self._cards)
        return listed or "none, so the engine runs on the CPU"

    def _shared_memory(self) -> str:
        detail = f"/dev/shm: {self._facts['Memory']['/dev/shm']}"
        if len(self._cards) < 2:
            return f"{detail}; only NCCL would need it"
        if "absent" in detail or shutil.disk_usage("/dev/shm").free < _NCCL_SHM_BYTES:
            raise _Concern(detail, "shm-too-small")
        return detail

    def _limits(self) -> str:
        detail = "; ".join(f"{name.lower()}: {limit}" for name, limit in self._facts["Limits"].items())
        if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < _FILES:
            raise _Concern(detail, "too-few-files")
        rdma = self._cards and self._facts["Network"]["RDMA adapters"] != "none"
        if rdma and resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
            raise _Concern(detail, "ib-memlock")
        return detail

    def _network(self) -> str:
        try:
            check_named_interfaces()
        except StartError as error:
            raise _Concern(str(error), error.cause) from None
        return self._facts["Network"]["Interfaces"]

    def _port(self) -> str:
        with closing(Listener(self._server)) as listener:
            return f"{listener.url} is free"

    def _checkpoint(self) -> str:
        folder = locate(self._config, weights=False)
        self._model = read_model_config(folder, self._config)
        if self._config.load_format == "dummy":
            return "the weights are made up"
        if not Path(self._config.model).expanduser().is_dir() and not any(folder.glob("*model*.[sb]*")):
            return "config.json is supported; the weights are not downloaded yet"
        return f"{size_text(check_weight_files(folder))} of weights, with sound headers"

    def _lead(self) -> str:
        config, folder = self._stand_in(), SHAPES[_STAND_IN]
        model = read_model_config(folder, config)
        supervisor = Supervisor(config, model, folder, lambda _: None, measure=True)
        asyncio.run(supervisor.rehearse())
        self._supervisor = supervisor
        detail = f"{self._config.devices} worker{'s' * (self._config.devices > 1)} passed, an empty step too"
        if not supervisor.timings:
            return detail
        small, large = supervisor.timings
        self.speeds = {"latency_us": small.seconds * 1e6, "bandwidth_gb_s": large.size / large.seconds / 1e9}
        return "{}; all-reduce latency {:.0f} µs, bandwidth {:.2f} GB/s".format(detail, *self.speeds.values())

    def _follow(self) -> str:
        config = self._stand_in()
        # Whether the head answers can be learnt without the token. If it does, it refuses this node by name.
        serve_node(config, config.node_rank, os.environ.get(TOKEN_VARIABLE, "").strip())
        return "this node's workers passed; the head has the figures"

    def _memory(self) -> str:
        assert self._model and self._supervisor
        outlook = forecast(self._config, self._model, self._supervisor.devices)
        if outlook.obstacle:
            raise outlook.obstacle
        return f"the weights fit, with a KV cache of about {outlook.tokens:,} tokens"

    def _stand_in(self) -> EngineConfig:
        return replace(
            self._config,
            model=_STAND_IN,
            load_format="dummy",
            hf_overrides={},
            quantization=None,
            max_num_seqs=1,
            max_num_batched_tokens=16,
            max_model_len=None,
            kv_cache_memory_bytes=None,
            num_gpu_blocks_override=None,
        )


def _attempt(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, "ok", check())
    except YokeError as error:
        cause = error.cause if error.cause in CAUSES else "worker-crashed"
        return Check(
            name,
            "warning" if isinstance(error, _Concern) else "failed",
            str(error),
            cause,
            CAUSES[cause].remedy,
        )
