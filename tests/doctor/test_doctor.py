"""`yoke doctor`, and starts with faults that are made for real."""

import io
import json
import os
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import namespaces
from namespaces import HEAD, NODE, inside, ip, two_hosts
from serving import TOKEN, YOKE, free_port, node, serving

from yoke.cli.checkup import Checkup
from yoke.config import EngineConfig
from yoke.doctor.diagnosis import diagnose
from yoke.server.settings import ServerConfig


def fails(cause, seconds, *args, before=()):
    began = time.monotonic()
    result = subprocess.run([*before, *YOKE, *map(str, args)], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and time.monotonic() - began < seconds
    assert f"\nCause: {cause}\nRemedy: " in result.stderr and "Traceback" not in result.stderr
    assert diagnose(io.BytesIO(result.stderr.encode())).cause.id == cause
    return result


def with_mount(mount):
    """A prefix for a command that runs in a mount namespace of its own."""
    return ["unshare", "--mount", "sh", "-c", f'mount {mount} && exec "$@"', "-"]


def test_a_healthy_host_passes_and_its_collectives_are_timed_however_small_dev_shm_is(checkpoint):
    before = with_mount("-t tmpfs -o size=64k none /dev/shm") if os.geteuid() == 0 else []
    command = [*before, *YOKE, "doctor", checkpoint("gpt2-48"), "-tp", "2", "--port", "0", "--json"]
    report = json.loads(subprocess.check_output(command))
    assert report["ok"] and report["cause"] is None
    assert {check["name"] for check in report["checks"]} >= {
        "Cards",
        "Port",
        "Checkpoint",
        "Collectives",
        "Memory",
    }
    assert all(speed > 0 for speed in report["collectives"].values())


def test_a_taken_port_a_truncated_checkpoint_and_a_node_with_no_head(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gpt2-48"), tmp_path / "model")
    with open(folder / "model.safetensors", "r+b") as file:
        file.truncate(100_000)
    with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as holder:
        joining = ("doctor", "-n", 2, "-r", 1, "--master-port", free_port())
        headless = pool.submit(fails, "rendezvous-unreachable", 20, *joining)  # it only waits
        port = holder.getsockname()[1]
        fails("port-in-use", 10, "serve", checkpoint("gpt2-48"), "--port", port)
        fails("model-files-bad", 15, "serve", folder, "--port", 0)
        report = json.loads(fails("port-in-use", 40, "doctor", folder, "--port", port, "--json").stdout)
    failed = [check["cause"] for check in report["checks"] if check["status"] == "failed"]
    assert report["cause"] == "port-in-use" and failed == ["port-in-use", "model-files-bad"]
    assert "nothing listens" in headless.result().stdout


def test_the_doctor_opens_the_listener_as_a_server_would(tmp_path):
    for server, status, detail in (
        (ServerConfig(uds=str(tmp_path / "api")), "ok", "unix:"),
        (ServerConfig(port=0, ssl_certfile=str(tmp_path / "absent.pem")), "failed", "absent.pem"),
    ):
        check = next(check for check in Checkup(EngineConfig(), server, False).run() if check.name == "Port")
        assert check.status == status and detail in check.detail
    assert not (tmp_path / "api").exists()


@namespaces.needed
def test_a_dropped_port_and_an_unknown_name_are_told_apart(tmp_path):
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    joining = ("doctor", "-n", 2, "-r", 1, "--join-timeout", 1, "--master-addr")
    with two_hosts() as (_, far), inside(far):
        ip(f"-n {far} neighbour add {HEAD} lladdr 02:00:00:00:00:01 dev wire")  # packets vanish
        assert "dropping the packets" in fails("rendezvous-unreachable", 10, *joining, HEAD).stderr
        no_dns = with_mount(f"--bind {tmp_path}/nsswitch.conf /etc/nsswitch.conf")
        assert (
            "does not resolve"
            in fails("rendezvous-unreachable", 10, *joining, "nohead", before=no_dns).stderr
        )


@namespaces.needed
def test_a_name_that_is_loopback_and_a_wrong_interface_are_worked_around(checkpoint, tmp_path):
    (tmp_path / "head").write_text(f"127.0.0.1 localhost\n127.0.1.1 chief {socket.gethostname()}\n")
    (tmp_path / "far").write_text(f"127.0.0.1 localhost\n127.0.1.1 {socket.gethostname()}\n{HEAD} chief\n")
    common = (checkpoint("gpt2-48"), "-n", 2, "-tp", 2, "--master-addr", "chief")
    env = TOKEN | {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        two_hosts() as (head, far),
        inside(far),
        node(*common, "-r", 1, env=env, before=with_mount(f"--bind {tmp_path}/far /etc/hosts")),
        inside(head),
        serving(*common, env=env, before=with_mount(f"--bind {tmp_path}/head /etc/hosts")) as server,
    ):
        assert server.call("/v1/completions", {"prompt": [1, 2]})[0] == 200
        assert "Worked around gloo-loopback" in server.log and f"joined from {NODE}" in server.log


@namespaces.needed
def test_a_firewall_between_the_workers_is_named(checkpoint):
    common = (checkpoint("gpt2-48"), "-n", 2, "-tp", 2, "--master-addr", HEAD, "--worker-timeout", 3)
    with two_hosts() as (head, far):
        # All that the far host sends to the head is lost, but for what goes to the nodes' port.
        ip(f"-n {far} rule add priority 10 ipproto tcp dport 29501 lookup main")
        ip(f"-n {far} rule add priority 20 ipproto tcp blackhole")
        with (
            inside(far),
            node(*common, "-r", 1, env=TOKEN) as other,
            inside(head),
            serving(*common, env=TOKEN, wait=False) as server,
        ):
            assert server.process.wait(60) == other.wait(10) == 1
            assert all("Cause: peer-port-blocked" in log for log in (server.log, other.log()))
