"""Ray as a launcher. It reserves the devices and starts a node on each of their hosts.

From there on the nodes are the same as those started by hand, so no step passes through Ray.
"""

import asyncio
import importlib.util
import logging
import os
import secrets
import socket
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from yoke import resources
from yoke.cluster.node import serve_node
from yoke.config import EngineConfig
from yoke.doctor.cards import usable_cards
from yoke.errors import StartError, YokeError

logger = logging.getLogger(__name__)

_PLACEMENT_SECONDS = 10
_START_SECONDS = 90  # `ray.init` has no deadline, and retries a silent head for over ten minutes


async def place(config: EngineConfig) -> "Placement | None":
    """The devices on Ray, if it is asked for, or if this host has too few and a cluster has enough."""
    asked = config.distributed_executor_backend == "ray"
    short = (
        config.nnodes == 1
        and config.devices > 1
        and config.devices > (config.node_devices or len(usable_cards(config)) or resources.usable_cores())
    )
    if not (asked or (short and config.distributed_executor_backend is None)):
        return None
    try:
        address = await asyncio.to_thread(_running_cluster)
        if address is None and not asked:
            return None
        return await _place_in_time(config, address)
    except StartError as error:
        if asked:
            raise
        logger.warning("%s All workers will run on this host.", error)
        return None


async def _place_in_time(config: EngineConfig, cluster: str | None) -> "Placement":
    """Ray cannot be interrupted. So it starts in a thread that may be left behind, and is then undone."""
    placed: Future[Placement] = Future()
    placed.set_running_or_notify_cancel()

    def run() -> None:
        try:
            placed.set_result(placement := Placement(config, cluster))
        except BaseException as error:
            placed.set_exception(error)
        else:
            placement.closed.wait()  # a private Ray dies with the thread that starts it

    threading.Thread(target=run, name="yoke-ray", daemon=True).start()
    seconds = min(config.join_timeout, _START_SECONDS)
    try:
        return await asyncio.wait_for(asyncio.wrap_future(placed), seconds)
    except (TimeoutError, asyncio.CancelledError) as error:
        placed.add_done_callback(lambda late: None if late.exception() else late.result().close())
        if isinstance(error, TimeoutError):
            raise StartError(f"Ray did not start in {seconds} s.", "ray-unavailable") from None
        raise


class Placement:
    def __init__(self, config: EngineConfig, cluster: str | None) -> None:
        self.token = secrets.token_hex(32)  # it travels inside Ray, whose users can run any code anyway
        self.closed = threading.Event()
        self._config = config
        self._ray, self._ours = _connect(cluster, config.devices)
        self._group: Any = None
        self._actors: list[Any] = []
        self._refusal: StartError | None = None
        try:
            self._reserve()
        except BaseException:
            self.close()
            raise
        self.nodes = range(len(set(self._homes)))
        self.address: str = self._ray.util.get_node_ip_address()

    def start_nodes(self, folder: Path, port: int, changed: Callable[[], None]) -> None:
        # A hub model is downloaded by each node. A folder must have the same path on all.
        model = str(folder) if Path(self._config.model).expanduser().is_dir() else self._config.model
        for node, (home, devices) in enumerate(Counter(self._homes).items()):
            config = replace(
                self._config,
                model=model,
                master_addr=self.address,
                master_port=port,
                node_devices=devices,
            )
            options = {"max_restarts": -1, "max_task_retries": -1, **self._inside(self._homes.index(home))}
            actor = self._ray.remote(_NodeActor).options(**options).remote()
            ending = actor.serve.remote(config, node, self.token, devices * self._cores, *self._cards(home))
            self._actors.append((actor, asyncio.create_task(self._watch(node, ending, changed))))

    def check(self) -> None:
        if self._refusal:
            raise self._refusal

    def close(self) -> None:
        if self._group and self._ray.is_initialized():
            self._ray.util.remove_placement_group(self._group)  # which ends its actors
        if self._ours:
            self._ray.shutdown()
        self.closed.set()

    def _reserve(self) -> None:
        """One bundle for each device: a GPU, or as many cores as the cluster can give them all."""
        ray, config, devices = self._ray, self._config, self._config.devices
        wants_cards = config.device == "cuda" or (config.device == "auto" and not config.float32)
        self._kind = (
            "GPU" if wants_cards and (config.device == "cuda" or "GPU" in ray.cluster_resources()) else "CPU"
        )
        sizes = [int(node["Resources"].get(self._kind, 0)) for node in ray.nodes() if node["Alive"]]
        free = int(ray.available_resources().get(self._kind, 0))
        shortage = StartError(
            f"{devices} devices need {devices} {self._kind}s of Ray's cluster, but it has {free} free, "
            f"of {sum(sizes)} on {len(sizes)} node{'s' * (len(sizes) > 1)}.",
            "ray-placement-stuck",
        )
        if sum(sizes) < devices:
            raise shortage
        self._cores = 1
        # Ray tells only the total that is free, so on a busy cluster wider bundles might fit no node.
        if self._kind == "CPU" and free == sum(sizes):
            widths = range(1, max(sizes) + 1)
            self._cores = max(width for width in widths if sum(size // width for size in sizes) >= devices)
        self._group = ray.util.placement_group([{self._kind: self._cores}] * devices, strategy="PACK")
        if not self._group.wait(_PLACEMENT_SECONDS):
            raise shortage
        homes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        self._homes = [homes[bundle] for bundle in range(devices)]
        logger.info("Ray has placed %d devices on %d node(s).", devices, len(set(self._homes)))

    def _cards(self, home: str) -> list[Any]:
        """Only a task inside a bundle learns which card Ray has given it."""
        bundles = [
            bundle for bundle, other in enumerate(self._homes) if other == home and self._kind == "GPU"
        ]
        ask = self._ray.remote(_own_card)
        return [ask.options(num_gpus=1, **self._inside(bundle)).remote() for bundle in bundles]

    def _inside(self, bundle: int) -> dict[str, Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        return {"num_cpus": 0, "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, bundle)}

    async def _watch(self, node: int, ending: Any, changed: Callable[[], None]) -> None:
        try:
            message, cause = await ending
        except self._ray.exceptions.RayError as error:
            message, cause = str(error).strip().splitlines()[-1], None
        self._refusal = StartError(f"Ray's node {node} cannot serve: {message}", cause or "ray-unavailable")
        changed()


def _own_card() -> str:
    return os.environ["CUDA_VISIBLE_DEVICES"]


class _NodeActor:
    def serve(
        self, config: EngineConfig, node: int, token: str, cores: int, *cards: str
    ) -> tuple[str, str | None]:
        """Returns why it has stopped."""
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        try:
            serve_node(config, node, token, cores)
        except YokeError as error:
            return str(error), error.cause
        return "It was dismissed.", None


def _running_cluster() -> str | None:
    """The cluster that `ray.init` would join, if it answers. Ray itself would retry for minutes."""
    named = os.environ.get("RAY_ADDRESS", "auto") or "auto"
    if named == "local":
        return None
    record = Path(
        os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "ray", "ray_current_cluster"
    )
    address = named if named != "auto" else record.read_text().strip() if record.exists() else None
    if address is None:
        return None
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except (OSError, ValueError) as error:
        if named == "auto":
            return None  # the record outlives a cluster that was not stopped cleanly
        raise StartError(
            f"RAY_ADDRESS is {named}, but no Ray answers at that host and port: {error}.", "ray-unavailable"
        ) from None
    return address


def _connect(cluster: str | None, devices: int) -> tuple[Any, bool]:
    """The `ray` module, connected, and whether Yoke made the connection."""
    if importlib.util.find_spec("ray") is None:
        raise StartError("Ray is not installed: pip install ray.", "ray-unavailable")
    import ray

    if ray.is_initialized():
        return ray, False
    try:
        if cluster:
            ray.init(cluster, logging_level=logging.ERROR)
        else:
            _start_local(ray, max(devices, resources.usable_cores()))
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise StartError(f"Ray did not start: {error}", "ray-unavailable") from None
    return ray, True


def _start_local(ray: Any, cpus: int) -> None:
    """A Ray for this engine alone: on loopback, and with nothing that calls out."""
    from unittest import mock

    private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, private),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Without a dashboard, this process only gathers usage, and it probes the cloud's metadata
        # service even when reports are off. Ray has no option for leaving it out.
        mock.patch(
            "ray._private.node.Node.start_api_server", lambda node, **_: setattr(node, "_webui_url", "")
        ),
    ):
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            object_store_memory=100 << 20,
            logging_level=logging.ERROR,
        )
