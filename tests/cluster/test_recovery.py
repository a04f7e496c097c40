"""Real workers are killed, frozen and poisoned under open streams."""

import os
import shutil
import signal
import time

import pytest
from folders import SMOL
from serving import all_end, eventually, serving
from streams import open_streams, texts

POISON = 444  # as in faults/sitecustomize.py


@pytest.fixture
def faulty(checkpoint, faults):
    return lambda *args: serving(checkpoint("llama-80"), *args, env=faults.env)


def is_healthy(server):
    return server.call("/health")[0] == 200


@pytest.mark.deadline
def test_streams_go_on_unchanged_after_a_kill_and_a_freeze():
    with serving(SMOL, "-tp", 2) as server:
        undisturbed = texts(open_streams(server, 60))
        for number, deadline in ((signal.SIGKILL, 10), (signal.SIGSTOP, 40)):
            workers, streams = server.workers(), open_streams(server, 60)
            workers[-1].send_signal(number)
            assert eventually(lambda: not is_healthy(server), deadline)
            assert "recovering" in server.call("/health")[1]["error"]["message"]
            assert texts(streams) == undisturbed
            assert max(stream.longest_pause for stream in streams) < deadline
            assert is_healthy(server) and all_end(workers) and len(server.workers()) == 2
        assert "Traceback" not in server.log


def test_a_pause_of_everything_is_no_hang_but_a_stage_that_only_beats_is(faulty, faults):
    with faulty("-pp", 2, "--worker-timeout", 3) as server:
        workers, undisturbed = server.workers(), faults.undisturbed(server)
        with faults.streams(server) as streams:
            for number, seconds in ((signal.SIGSTOP, 4.5), (signal.SIGCONT, 0)):
                for process in (server.process, *workers):
                    process.send_signal(number)
                time.sleep(seconds)
        assert texts(streams) == undisturbed and server.workers() == workers

        with faults.streams(server) as streams:
            faults.cue("stall")
        assert texts(streams) == undisturbed
        assert "No worker has made progress" in server.log and server.log.count("Restarting") == 1


def test_a_request_that_crashes_workers_fails_alone(faulty, faults):
    with faulty() as server:
        undisturbed = faults.undisturbed(server)
        with faults.streams(server) as streams:
            status, body = server.call("/v1/completions", {"prompt": [POISON, 1, 2]})
        assert status == 500 and "twice crashed a worker while running alone" in body["error"]["message"]
        assert texts(streams) == undisturbed
        assert server.log.count("Restarting") == 4


def test_a_device_that_stays_away_is_planned_around_and_a_killed_server_leaves_nothing(faulty, faults):
    before = set(os.listdir("/dev/shm"))
    with faulty("-tp", 2, "--distributed-executor-backend", "mp") as server:
        with faults.streams(server) as streams:
            dead = faults.cue("dead-1")
            server.workers()[-1].kill()
        texts(streams)
        assert "on 1 of 2 devices" in server.log and len(server.workers()) == 1
        dead.unlink()
        server.workers()[0].kill()
        assert eventually(lambda: "on 2 of 2 devices" in server.log)

        with faults.streams(server):
            workers = server.workers()
            workers[0].suspend()  # the other is then stuck in a collective, and this one can notice nothing
            server.process.kill()
        assert all_end(workers)
    assert set(os.listdir("/dev/shm")) <= before


def test_workers_that_die_on_any_request_reach_the_cap(faulty, faults):
    with faulty("--max-restarts", 3) as server:
        faults.cue("broken")
        errors = [server.call("/v1/completions", {"prompt": [1]})[1]["error"]["message"] for _ in range(2)]
        assert "twice crashed" in errors[0] and "--max-restarts" in errors[1]
        assert server.process.wait(30) == 1


def test_the_cap_counts_only_restarts_without_progress_and_other_weights_end_the_streams(
    checkpoint, faults, tmp_path
):
    folder = shutil.copytree(checkpoint("llama-80"), tmp_path / "model")
    with serving(folder, "--max-restarts", 1, env=faults.env) as server:
        with faults.streams(server) as streams:
            server.workers()[0].kill()
        texts(streams)
        with faults.streams(server) as streams:
            (folder / "model.safetensors").touch()
            server.workers()[0].kill()
        assert server.process.wait(30) == 1
        for stream in streams:
            stream.join(10)
            assert "--max-restarts" in str(stream.error)
            assert "model.safetensors has changed" in str(stream.error)  # so a second restart was tried
        assert "Cause: model-files-bad" in server.log and "Traceback" not in server.log
