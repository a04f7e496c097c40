"""Real workers are killed, frozen and poisoned under open streams."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from folders import SMOL
from serving import all_end, eventually, serving
from streams import open_streams, texts

POISON = 444  # as in faults/sitecustomize.py


@pytest.fixture
def faulty(checkpoint, tmp_path):
    """Serves a small model, whose workers take their cues from files in `tmp_path`."""
    env = {"PYTHONPATH": str(Path(__file__).parent / "faults"), "FAULTS": str(tmp_path)}
    return lambda *args: serving(checkpoint("llama-80"), *args, env=env)


def is_healthy(server):
    return server.call("/health")[0] == 200


@pytest.mark.deadline
@pytest.mark.parametrize("tp", [1, 2])
def test_streams_go_on_unchanged_after_a_kill_and_a_freeze(tp):
    with serving(SMOL, "-tp", tp) as server:
        undisturbed = texts(open_streams(server, 60))
        for number, deadline in ((signal.SIGKILL, 10), (signal.SIGSTOP, 40)):
            workers, streams = server.workers(), open_streams(server, 60)
            workers[-1].send_signal(number)
            assert eventually(lambda: not is_healthy(server), deadline)
            assert "recovering" in server.call("/health")[1]["error"]["message"]
            assert texts(streams) == undisturbed
            assert max(stream.longest_pause for stream in streams) < deadline
            assert is_healthy(server) and all_end(workers) and len(server.workers()) == tp
        assert "Traceback" not in server.log


def test_a_stage_that_beats_but_does_not_advance_is_restarted(faulty, tmp_path):
    with faulty("-pp", 2, "--worker-timeout", 3) as server:
        undisturbed = texts(open_streams(server, 800))
        streams = open_streams(server, 800)
        (tmp_path / "stall").touch()
        assert texts(streams) == undisturbed
        assert "No worker has made progress" in server.log


def test_a_pause_of_everything_is_no_hang(faulty):
    with faulty("--worker-timeout", 3) as server:
        workers, streams = server.workers(), open_streams(server, 800)
        for number, seconds in ((signal.SIGSTOP, 5), (signal.SIGCONT, 0)):
            for process in (server.process, *workers):
                process.send_signal(number)
            time.sleep(seconds)
        texts(streams)
        assert server.workers() == workers


def test_a_request_that_crashes_workers_fails_alone(faulty):
    with faulty() as server:
        undisturbed = texts(open_streams(server, 800))
        streams = open_streams(server, 800)
        status, body = server.call("/v1/completions", {"prompt": [POISON, 1, 2]})
        assert status == 500 and "twice crashed a worker while running alone" in body["error"]["message"]
        assert texts(streams) == undisturbed
        assert server.log.count("Restarting") == 4


def test_a_device_that_stays_away_is_planned_around(faulty, tmp_path):
    with faulty("-tp", 3, "--distributed-executor-backend", "mp") as server:
        streams = open_streams(server, 800)
        (tmp_path / "dead-2").touch()
        server.workers()[-1].kill()
        texts(streams)
        assert "on 2 of 3 devices" in server.log and len(server.workers()) == 2
        (tmp_path / "dead-2").unlink()
        server.workers()[0].kill()
        assert eventually(lambda: "on 3 of 3 devices" in server.log)


def test_workers_that_die_on_any_request_reach_the_cap(faulty, tmp_path):
    with faulty("--max-restarts", 3) as server:
        (tmp_path / "broken").touch()
        errors = [server.call("/v1/completions", {"prompt": [1]})[1]["error"]["message"] for _ in range(2)]
        assert "twice crashed" in errors[0] and "--max-restarts" in errors[1]
        assert server.process.wait(30) == 1


def test_streams_never_go_on_with_other_weights(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gpt2-48"), tmp_path / "model")
    with serving(folder) as server:
        (folder / "model.safetensors").touch()
        server.workers()[0].kill()
        assert server.process.wait(30) == 1
        assert "model.safetensors has changed" in server.log and "Cause: model-files-bad" in server.log


def test_the_cap_counts_only_restarts_without_progress(faulty, tmp_path):
    with faulty("--max-restarts", 1) as server:
        for _ in range(2):
            streams = open_streams(server, 800)
            server.workers()[0].kill()
            texts(streams)
        streams = open_streams(server, 800)
        (tmp_path / "dead-0").touch()
        server.workers()[0].kill()
        assert server.process.wait(30) == 1
        for stream in streams:
            stream.join(10)
            assert "--max-restarts" in str(stream.error) and "exited with status 3" in str(stream.error)
        assert "Traceback" not in server.log


def test_killing_the_server_leaves_nothing(faulty):
    before = set(os.listdir("/dev/shm"))
    with faulty("-tp", 2) as server:
        workers = server.workers()
        open_streams(server, 800)
        workers[0].suspend()  # the other is then stuck in a collective, and this one can notice nothing
        server.process.kill()
        assert all_end(workers)
    assert set(os.listdir("/dev/shm")) <= before
