"""Slow preparation, with work that waits until the test lets it go."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest
from starlette.requests import ClientDisconnect, Request

from yoke.errors import OverloadedError
from yoke.server.lanes import Lanes


def showing(part):
    return {"messages": [{"role": "user", "content": [part]}]}


LINK = "http://127.0.0.1:1/cat.png"  # never opened: the work here is the test's own
BODIES = {
    "text": [{"prompt": "word " * 2000}],
    "huge": [{"prompt": "word " * 300_000}],
    "grammar": [
        {"guided_json": {}},
        {"guided_regex": "a"},
        {"tools": [{}]},
        {"response_format": {"type": "json_object"}},
        {"text": {"format": {}}},
        {"output_config": {"format": {}}},
    ],
    "image": [
        showing({"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}),
        showing({"type": "image", "source": {"type": "base64", "data": ""}}),
    ],
    "download": [
        showing({"type": "image_url", "image_url": {"url": LINK}}),
        showing({"type": "input_image", "image_url": LINK.upper()}),
        showing({"type": "image", "source": {"type": "url", "url": LINK}}),
        {"input": [{"type": "function_call_output", "output": [{"type": "input_image", "image_url": LINK}]}]},
    ],
}


def prepare(lanes, body, work):
    """The task that prepares the body, and a function by which its client leaves."""
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    task = asyncio.create_task(lanes.prepare(Request({"type": "http", "headers": []}, messages.get), work))
    return task, lambda: messages.put_nowait({"type": "http.disconnect"})


def thread_name(body):
    return threading.current_thread().name


@pytest.mark.parametrize("jammed", ["text", "grammar", "image", "download"])
def test_a_crowd_of_one_kind_delays_no_other_kind(jammed):
    async def main():
        lanes = Lanes(most_waiting=100, most_bytes=2**24)
        crowd = [prepare(lanes, BODIES[jammed][0], lambda _: release.wait())[0] for _ in range(40)]
        try:
            plain = showing({"type": "text", "text": f"An image of tools: {LINK}"}) | {"tools": []}
            assert await prepare(lanes, plain, thread_name)[0] == thread_name(None)
            for lane in BODIES.keys() - {jammed}:
                for body in BODIES[lane]:
                    name = await asyncio.wait_for(prepare(lanes, body, thread_name)[0], 30)
                    assert name.startswith(f"yoke-{lane}")
        finally:
            release.set()
        assert all(await asyncio.gather(*crowd))

    release = threading.Event()
    asyncio.run(main())


@pytest.mark.parametrize(("count", "size"), [(1, 2**20), (100, 5 * len('{"guided_json": {}}'))])
def test_the_wait_is_bounded_and_a_client_that_leaves_gives_up_its_place(monkeypatch, count, size):
    async def main():
        monkeypatch.setattr("yoke.server.lanes.MOST_WAITING_BYTES", size)
        lanes, body, begun = Lanes(most_waiting=count, most_bytes=2**24), BODIES["grammar"][0], []
        crowd = [prepare(lanes, body, lambda _: release.wait())[0] for _ in range(4)]
        try:
            waiting, leave = prepare(lanes, body, begun.append)
            with pytest.raises(OverloadedError):
                await prepare(lanes, body, begun.append)[0]
            leave()
            with pytest.raises(ClientDisconnect):
                await waiting
            successor, _ = prepare(lanes, body, bool)
            await asyncio.sleep(0)
        finally:
            release.set()
        assert all(await asyncio.gather(*crowd, successor)) and not begun

    release = threading.Event()
    asyncio.run(main())


def test_work_that_never_ends_does_not_keep_the_process_alive():
    script = f"""
import asyncio, runpy, threading
here, begun = runpy.run_path({__file__!r}), threading.Event()
async def main():
    here["prepare"](here["Lanes"](1, 99), {{"tools": [1]}}, lambda _: (begun.set(), threading.Event().wait()))
    await asyncio.to_thread(begun.wait)
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
