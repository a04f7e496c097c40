import json
import shutil
import signal
import socket

import pytest
from folders import variant
from safetensors.torch import load_file, save_file
from serving import all_end, eventually, read_events, serving

from yoke.errors import StartError
from yoke.server.listener import Listener
from yoke.server.settings import ServerConfig

PATH = "/v1/completions"
ENDLESS = {"prompt": [1], "n": 1000, "max_tokens": 1000, "ignore_eos": True, "stream": True}


@pytest.fixture
def tiny(checkpoint):
    return [checkpoint("gpt2-48"), "--max-num-seqs", 2]


def started(server, body):
    response = server.open(PATH, body).getresponse()
    assert response.readline().startswith(b"data: ")
    return response


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def assert_clean_exit(server, workers, within):
    assert server.process.wait(within) == 0
    assert all_end(workers) and "Traceback" not in server.log, server.log


def test_ctrl_c_cuts_requests_with_an_error_and_exits_cleanly(tiny):
    with serving(*tiny, wait=False) as server:
        assert server.wait_healthy() <= {"The engine's state is: starting."}
        stream, workers = started(server, ENDLESS), server.workers()
        whole = server.open(PATH, ENDLESS | {"stream": False})
        assert eventually(lambda: server.call("/load")[1]["server_load"] > 1000)
        server.process.send_signal(signal.SIGINT)
        assert read_events(stream)[-1]["error"]["code"] == 503
        assert "shut down" in json.load(whole.getresponse())["error"]["message"]
        assert_clean_exit(server, workers, within=5)


@pytest.mark.parametrize("listening", [False, True])
def test_ctrl_c_while_starting(tiny, listening):
    with serving(*tiny, wait=False) as server:
        assert eventually(server.workers, 60)
        workers = server.workers()
        if listening:
            workers[0].suspend()
            assert eventually(lambda: not refuses_connections(server), 60)
            for status, body in (server.call("/health"), server.call(PATH, ENDLESS)):
                assert status == 503 and "starting" in body["error"]["message"]
        server.process.send_signal(signal.SIGINT)
        assert_clean_exit(server, workers, within=5)


def test_a_port_taken_during_the_start_is_named():
    listener = Listener(ServerConfig(port=0))
    with (
        socket.create_server(listener.socket.getsockname()),
        pytest.raises(StartError, match="Cannot listen"),
    ):
        listener.listen()
    listener.close()


def test_sigterm_drains_and_a_second_signal_stops_at_once(tiny):
    with serving(*tiny) as server:
        long, short = started(server, ENDLESS), started(server, ENDLESS | {"n": 1, "priority": -1})
        workers = server.workers()
        server.process.terminate()
        assert eventually(lambda: refuses_connections(server))
        assert read_events(short)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.poll() is None
        server.process.terminate()
        assert "error" in read_events(long)[-1]
        assert_clean_exit(server, workers, within=5)


def test_a_unix_socket_is_replaced_only_if_stale_and_a_stalled_client_does_not_hold_its_drain(tiny, tmp_path):
    path = tmp_path / "api"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with serving(*tiny, "--uds", path, "--shutdown-timeout", 0.5, wait=False) as server:
        assert eventually(lambda: f"at unix:{path}" in server.log, 120), server.log
        with pytest.raises(StartError, match="in use"):
            Listener(ServerConfig(uds=str(path)))
        assert refuses_connections(server)
        server.uds = path
        stalled = server.open(PATH, b"{", headers={"Content-Length": "99"})
        stream, workers = started(server, ENDLESS), server.workers()
        server.process.terminate()
        assert "error" in read_events(stream)[-1]
        assert_clean_exit(server, workers, within=8)
        stalled.close()
        assert not path.exists()


def test_nan_logits_fail_the_request_and_sigkill_leaves_no_worker(tiny, tmp_path):
    path = shutil.copytree(tiny[0], tmp_path / "model") / "model.safetensors"
    weights = load_file(tiny[0] / path.name)
    weights["transformer.wpe.weight"][4] = float("nan")  # only sequences that reach this position are harmed
    save_file(weights, path)
    with serving("--model", path.parent, env={"VLLM_API_KEY": "from-env"}) as server:
        assert server.call("/v1/models")[0] == 401
        server.api_key = "from-env"
        body = {"prompt": [1], "ignore_eos": True}
        status, reply = server.call(PATH, body)
        assert (status, reply["error"]["type"]) == (500, "InternalServerError")
        *tokens, last = server.stream(PATH, body)
        assert tokens and last == reply
        assert server.call(PATH, body | {"max_tokens": 2})[0] == 200

        workers = server.workers()
        server.process.kill()
        assert workers and all_end(workers)


def test_weights_that_cannot_load_end_the_server_with_their_cause(tiny, tmp_path):
    with serving(variant(tmp_path, str(tiny[0]), {"model.safetensors": b"junk"}), wait=False) as server:
        assert server.process.wait(60) == 1
        assert "model.safetensors" in server.log and "Traceback" not in server.log, server.log
