"""Several nodes: on loopback, and in network namespaces whose link is cut."""

import shutil

import namespaces
import psutil
from checkpoints import random_prompts
from namespaces import HEAD, inside, ip, two_hosts
from oracle import SCORED, logprobs
from serving import TOKEN, eventually, free_port, node, serving
from streams import texts

from yoke import LLM


def test_nodes_and_stages_give_the_bits_of_one_host(checkpoint, monkeypatch, tmp_path):
    """The node starts first, with the model under another path.

    The first stage has ranks on both hosts, and the second is reached over the network.
    """

    def run(**settings):
        with LLM(folder, tensor_split="1,1,1", tensor_parallel_size=3, **settings) as llm:
            return [logprobs(output) for output in llm.generate(random_prompts(150, 3, 20), SCORED)]

    monkeypatch.setenv("YOKE_CLUSTER_TOKEN", TOKEN["YOKE_CLUSTER_TOKEN"])
    folder, port = checkpoint("llama-80"), free_port()
    elsewhere = shutil.copytree(folder, tmp_path / "elsewhere")
    with node(elsewhere, "-n", 2, "-r", 1, "--master-port", port, "--node-devices", 4) as other:
        assert eventually(lambda: "nothing listens on that port" in other.log())
        apart = run(nnodes=2, master_port=port, pipeline_parallel_size=2)
        assert other.wait(10) == 0
    assert apart == run(distributed_executor_backend="mp")


def test_a_stranger_is_refused_and_sigterm_to_every_node_drains_the_streams(checkpoint, faults):
    common = (checkpoint("llama-80"), "-n", 2, "-pp", 2, "--master-port", free_port())
    with serving(*common, env=faults.env, wait=False) as server:
        with node(*common, "-r", 1, env={"YOKE_CLUSTER_TOKEN": "another"}) as stranger:
            assert stranger.wait(30) == 1
            assert all("YOKE_CLUSTER_TOKEN is not the head's" in log for log in (stranger.log(), server.log))
        with node(*common, "-r", 1, env=faults.env) as other:
            server.wait_healthy()
            with faults.streams(server) as streams:
                other.terminate()
                server.process.terminate()
            texts(streams)
            assert server.process.wait(20) == other.wait(20) == 0
        assert "Traceback" not in server.log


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
    common = (checkpoint("gpt2-48"), "-n", 2, "-tp", 2, "--join-timeout", 1, "--master-port")
    with (
        serving(*common, free_port(), env=TOKEN, wait=False) as server,
        node(*common, free_port(), "-r", 1) as other,
    ):
        assert server.process.wait(30) == other.wait(30) == 1
        assert "for node 1 in vain" in server.log and "Cannot reach the head" in other.log()


@namespaces.needed
def test_streams_outlast_a_link_that_is_cut_for_a_while_and_then_for_good(checkpoint, faults):
    common = (checkpoint("llama-80"), "-n", 2, "-tp", 2, "--master-addr", HEAD, "--rejoin-timeout", 6)
    faults.cue("impatient")
    with (
        two_hosts() as (head, far),
        inside(far),
        node(*common, "-r", 1, env=faults.env) as other,
        inside(head),
        serving(*common, env=faults.env) as server,
    ):
        undisturbed = faults.undisturbed(server)
        with faults.streams(server) as streams:
            ip(f"-n {far} link set wire down")
        assert eventually(lambda: server.call("/health")[0] == 503, 20)
        ip(f"-n {far} link set wire up")
        assert texts(streams) == undisturbed and "new plan" not in server.log

        with faults.streams(server) as streams:
            ip(f"-n {far} link set wire down")
        texts(streams)
        assert "on 1 of 2 devices" in server.log and server.call("/health")[0] == 200
        assert "Traceback" not in server.log + other.log()
