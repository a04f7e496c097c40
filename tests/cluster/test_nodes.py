"""Several nodes: on loopback, and in network namespaces whose link is cut."""

import shutil
import socket

import namespaces
import psutil
import pytest
from checkpoints import random_prompts
from namespaces import HEAD, inside, ip, two_hosts
from oracle import SCORED, logprobs
from serving import TOKEN, eventually, free_port, node, serving
from streams import open_streams, texts

from yoke import LLM


@pytest.mark.parametrize(("tp", "pp", "split"), [(3, 1, "1,1,1"), (2, 2, "1,1")])
def test_nodes_give_the_bits_of_one_host(checkpoint, monkeypatch, tp, pp, split):
    """The node starts first, and its count of devices is not the head's."""

    def run(**settings):
        layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "tensor_split": split}
        with LLM(folder, **layout, distributed_executor_backend="mp", **settings) as llm:
            return [logprobs(output) for output in llm.generate(random_prompts(150, 3, 20), SCORED)]

    monkeypatch.setenv("YOKE_CLUSTER_TOKEN", TOKEN["YOKE_CLUSTER_TOKEN"])
    folder, port = checkpoint("llama-80"), free_port()
    with node(folder, "-n", 2, "-r", 1, "--master-port", port, "--node-devices", 3 if pp > 1 else 1) as other:
        assert eventually(lambda: "nothing listens on that port" in other.log())
        apart = run(nnodes=2, master_port=port)
        assert other.wait(10) == 0
    assert apart == run()


def test_a_node_that_differs_is_refused_by_name(checkpoint, tmp_path):
    folder, port = checkpoint("gpt2-48"), free_port()
    retrained = shutil.copytree(folder, tmp_path / "retrained")
    weights = bytearray((retrained / "model.safetensors").read_bytes())
    weights[len(weights) // 3] ^= 1
    (retrained / "model.safetensors").write_bytes(weights)
    (tmp_path / "sitecustomize.py").write_text("import yoke.version; yoke.version.__version__ = '9.9'")
    joining = ("-n", 2, "-r", 1, "--master-port", port)

    with serving(folder, "-n", 2, "-tp", 2, "--master-port", port, env=TOKEN, wait=False) as server:
        for args, env, message in [
            ((folder,), {"YOKE_CLUSTER_TOKEN": "another"}, "YOKE_CLUSTER_TOKEN is not the head's"),
            ((folder,), TOKEN | {"PYTHONPATH": str(tmp_path)}, "Yoke's version is 9.9 on the node"),
            ((retrained,), TOKEN, "the checkpoint's weights"),
            ((checkpoint("llama-80"),), TOKEN, "the checkpoint's config.json"),
            ((folder, "--dtype", "float32"), TOKEN, "--dtype is float32 on the node, but auto on the head"),
        ]:
            with node(*args, *joining, env=env) as other:
                assert other.wait(30) == 1
                assert message in other.log() and message in server.log
        for junk in (b"GET / HTTP/1.1\r\n\r\n", b"\x03\0\0\0abc"):
            with socket.create_connection(("127.0.0.1", port), timeout=5) as stranger:
                stranger.sendall(junk)
                assert len(stranger.recv(1000)) < 100
        with node(shutil.copytree(folder, tmp_path / "elsewhere"), *joining):
            server.wait_healthy()
        assert "Traceback" not in server.log


def test_sigterm_to_every_node_drains_the_streams(checkpoint):
    common = (checkpoint("llama-80"), "-n", 2, "-tp", 2, "--master-port", free_port())
    with node(*common, "-r", 1) as other, serving(*common, env=TOKEN) as server:
        streams = open_streams(server, 300)
        other.terminate()
        server.process.terminate()
        texts(streams)
        assert server.process.wait(20) == other.wait(20) == 0


def test_a_launch_that_fails_on_the_head_leaves_no_worker_on_a_node(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gpt2-48"), tmp_path / "model")
    common = ("-n", 2, "-tp", 2, "--master-port", free_port())
    with (
        node(checkpoint("gpt2-48"), *common, "-r", 1) as other,
        serving(folder, *common, env=TOKEN) as server,
    ):
        (folder / "model.safetensors").touch()
        server.workers()[0].kill()
        assert eventually(lambda: "on 1 of 2 devices" in server.log)
        server.wait_healthy(60)
        assert len(psutil.Process(other.pid).children()) == 1


def test_nodes_do_not_wait_for_ever(checkpoint):
    common = (checkpoint("gpt2-48"), "-n", 2, "-tp", 2, "--join-timeout", 2, "--master-port")
    with (
        serving(*common, free_port(), env=TOKEN, wait=False) as server,
        node(*common, free_port(), "-r", 1) as other,
    ):
        assert server.process.wait(30) == other.wait(30) == 1
        assert "for node 1 in vain" in server.log and "Cannot reach the head" in other.log()


@namespaces.needed
def test_streams_outlast_a_link_that_is_cut_for_a_while_and_then_for_good(checkpoint):
    common = (checkpoint("llama-80"), "-n", 2, "-tp", 3, "--master-addr", HEAD, "--rejoin-timeout", 8)
    with (
        two_hosts() as (head, far),
        inside(far),
        node(*common, "-r", 1) as other,
        inside(head),
        serving(*common, env=TOKEN) as server,
    ):
        undisturbed = texts(open_streams(server, 400))
        streams = open_streams(server, 400)
        ip(f"-n {far} link set wire down")
        assert eventually(lambda: server.call("/health")[0] == 503, 20)
        ip(f"-n {far} link set wire up")
        assert texts(streams) == undisturbed

        streams = open_streams(server, 400)
        ip(f"-n {far} link set wire down")
        texts(streams)
        assert "on 2 of 3 devices" in server.log and server.call("/health")[0] == 200
        assert "Traceback" not in server.log + other.log()
