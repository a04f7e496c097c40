"""Real Ray clusters, in network namespaces, since Ray's own processes try to reach the internet."""

import asyncio
import os
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import namespaces
import psutil
import pytest
from checkpoints import random_prompts
from folders import folder_of
from namespaces import HEAD, NODE, inside, two_hosts
from oracle import mean_errors
from prose import PROSE
from serving import all_end, eventually, serving
from streams import open_streams, texts

from yoke import LLM, StartError
from yoke.cluster import ray_launcher
from yoke.config import EngineConfig

pytest.importorskip("ray")
pytestmark = namespaces.needed
RAY = ("--distributed-executor-backend", "ray")


@contextmanager
def ray_node(namespace, address, home, *args):
    # With this file in its home, Ray does not ask a metadata service which cloud it is in.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    env = os.environ | {
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    }
    command = [
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "start",
        "--block",
        f"--node-ip-address={address}",
    ]
    log = home / f"{address}.log"
    with inside(namespace), log.open("w") as file:
        sizes = ["--num-cpus=3", "--object-store-memory=100000000"]
        process = psutil.Popen(
            [*command, *sizes, *args], env=env | {"PYTHONUNBUFFERED": "1"}, stdout=file, stderr=file
        )
    try:
        assert eventually(lambda: "Ray runtime started" in log.read_text(), 90), log.read_text()
        yield process
    finally:
        end_family(process)


def end_family(process):
    family = [process, *process.children(recursive=True)] if process.poll() is None else []
    for member in family:
        if member.is_running():
            member.kill()
    assert all_end(family)


@pytest.fixture(scope="module")
def cluster():
    """Two nodes of three CPUs. The test runs on the head's host, where Ray's record names the cluster."""
    gpt2 = folder_of("gpt2")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for Ray's sockets
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAY_TMPDIR", str(home))
        patch.setenv("RAY_AUTH_TOKEN", "0123456789abcdef" * 4)  # Ray's own, which its newer releases ask for
        patch.delenv("RAY_ADDRESS", raising=False)
        head, far = stack.enter_context(two_hosts())
        stack.enter_context(ray_node(head, HEAD, home, "--head", "--include-dashboard=false"))
        other = stack.enter_context(ray_node(far, NODE, home, f"--address={HEAD}:6379"))
        stack.enter_context(inside(head))
        yield gpt2, other


def test_gpt2_on_six_devices_of_two_nodes(cluster, caplog):
    gpt2, _ = cluster
    with (
        caplog.at_level("INFO"),
        LLM(gpt2, tensor_parallel_size=6, distributed_executor_backend="ray") as llm,
    ):
        assert max(mean_errors(llm, gpt2, PROSE)) < 0.11
    assert "6 devices on 2 node" in caplog.text


def test_missing_resources_are_named_at_once(cluster):
    began = time.monotonic()
    with serving(cluster[0], "-tp", 7, *RAY, wait=False) as server:
        assert server.process.wait(60) == 1 and time.monotonic() - began < 20
        assert "need 7 CPUs" in server.log and "6 on 2 nodes" in server.log and "Traceback" not in server.log


def test_a_ray_that_starts_too_late_is_given_up_and_undone(monkeypatch):
    answer, closed = threading.Event(), threading.Event()

    def late(*_):
        answer.wait()
        return SimpleNamespace(closed=closed, close=closed.set)

    monkeypatch.setattr(ray_launcher, "Placement", late)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(StartError, match="Ray did not start in 1 s"):
        asyncio.run(ray_launcher.place(EngineConfig(distributed_executor_backend="ray", join_timeout=1)))
    answer.set()
    assert closed.wait(10)


def test_ray_is_used_unasked_and_a_lost_node_loses_no_stream(cluster, checkpoint):
    _, other = cluster
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(own)[:2])  # this host has too few devices
    try:
        with serving(checkpoint("llama-80"), "-tp", 4, "--rejoin-timeout", 2) as server:
            assert "4 devices on 2 node" in server.log
            streams = open_streams(server, 300)
            end_family(other)
            texts(streams)
            assert "new plan" in server.log
    finally:
        os.sched_setaffinity(0, own)


def test_a_local_ray_is_private_and_ends_with_the_server(cluster, checkpoint):
    with serving(checkpoint("gpt2-48"), "-tp", 3, *RAY, env={"RAY_ADDRESS": "local"}) as server:
        assert server.call("/v1/completions", {"prompt": random_prompts(9)[0]["prompt_token_ids"]})[0] == 200
        family = server.workers()
        listening = {
            link.laddr.ip for member in family for link in member.net_connections() if link.status == "LISTEN"
        }
        assert all(address.endswith("127.0.0.1") for address in listening), listening
        assert not any("dashboard.py" in word for member in family for word in member.cmdline())
        raylet = next(member for member in family if member.name() == "raylet")
        assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert all_end(family, 20)
