"""A server that runs one sequence and holds three, so that waiting and leaving can be seen."""

import json
import signal
from contextlib import ExitStack, closing

import pytest
from folders import SMOL
from serving import eventually, read_events, serving

from yoke.cli.main import main

PATH = "/v1/completions"
ENDLESS = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True}
SHORT = {"prompt": "Hi", "max_tokens": 1}

# An endless request that is not aborted holds the only seat for longer than this.
pytestmark = pytest.mark.timeout(30, func_only=True)


@pytest.fixture(scope="module")
def small():
    with serving(SMOL, "--max-num-seqs", 1, "--max-num-queued-reqs", 3, "--nul-delimiter") as server:
        yield server
        assert "Traceback" not in server.log, server.log


def test_a_full_queue_answers_503_and_clients_that_leave_free_it(small):
    with ExitStack() as clients:
        running = clients.enter_context(closing(small.open(PATH, ENDLESS | {"stream": True})))
        assert running.getresponse().readline().startswith(b"data: ")
        for stream in (False, True):
            queued = clients.enter_context(closing(small.open(PATH, ENDLESS | {"stream": stream})))
        assert queued.getresponse().status == 200
        status, body = small.call(PATH, SHORT | {"stream": True})
        assert status == 503 and "queue is full" in body["error"]["message"]
        assert small.call("/health")[0] == 200
    assert eventually(lambda: small.call(PATH, SHORT | {"n": 3})[0] == 200)


def test_a_lower_priority_number_goes_first(small):
    with closing(small.open(PATH, ENDLESS | {"stream": True})) as running:
        assert running.getresponse().readline().startswith(b"data: ")
        waiting = small.open(PATH, ENDLESS | {"stream": True, "priority": 5})
        assert waiting.getresponse().status == 200
        urgent = small.open(PATH, SHORT | {"stream": True, "priority": -5}).getresponse()
    assert read_events(urgent)[-1]["choices"][0]["finish_reason"]
    waiting.close()
    assert eventually(lambda: small.call(PATH, SHORT | {"n": 3})[0] == 200)


def test_a_stop_string_frees_the_seat(small):
    assert small.call(PATH, ENDLESS | {"stop": "e"})[1]["choices"][0]["stop_reason"] == "e"
    assert small.call(PATH, SHORT)[0] == 200


def test_with_no_key_a_rebound_name_and_a_posted_form_are_refused(small):
    for headers in ({"Host": f"a.example:{small.port}"}, {"Origin": "https://a.example"}):
        assert small.call(PATH, SHORT, headers=headers)[0] == 403


def test_generate_can_end_its_objects_with_nul(small):
    body = SHORT | {"max_tokens": 3, "temperature": 0}
    with closing(small.open("/generate", body | {"stream": True})) as connection:
        *objects, rest = connection.getresponse().read().split(b"\0")
    assert list(map(json.loads, objects))[-1] == small.call("/generate", body)[1] and not rest


def test_a_benchmark_counts_the_requests_that_are_refused(small, capsys):
    line = f"bench serve --base-url {small.url} --num-prompts 12 --input-len 2 --output-len 4 --json"
    assert main(line.split()) == 1
    printed = capsys.readouterr()
    assert "503" in printed.err and 0 < json.loads(printed.out)["failed"] < 12


def test_a_silent_stream_gets_keep_alives(small):
    [worker] = small.workers()
    worker.send_signal(signal.SIGSTOP)
    try:
        response = small.open(PATH, SHORT | {"stream": True}).getresponse()
        assert response.readline() == b": keep-alive\n"
    finally:
        worker.send_signal(signal.SIGCONT)
    assert read_events(response)[-1]["choices"][0]["finish_reason"]
