"""The control channel and the handshake, in this process, on loopback. YOKE_FUZZ multiplies the cases."""

import asyncio
import contextlib
import os
import random
import shutil
import socket
import tracemalloc
from dataclasses import replace

import msgspec
import pytest

from yoke.cluster import wire
from yoke.cluster.channel import Channel
from yoke.cluster.facts import gather_facts
from yoke.cluster.head import Head
from yoke.cluster.host import Offer
from yoke.cluster.node import _Node
from yoke.config import EngineConfig
from yoke.doctor.cards import Card
from yoke.errors import StartError
from yoke.protocol import HEADER, Failed, Heartbeat, Step, StepResult, frame

CASES = 300 * int(os.environ.get("YOKE_FUZZ", "1"))
TOKEN = "a secret"
OFFER = Offer(2**30, 2, None, [Card("Fake", "GPU-0", 1, 2)])
JOIN = wire.Join(b"p" * 32, b"n" * 32, 1, {"Yoke's version": "1"}, OFFER)
GREETINGS = [wire.Challenge(b"n" * 32), wire.Welcome(b"p" * 32), wire.Dismiss(Failed("No.", "node-refused"))]
LATER = [wire.Deliver(Step(1, 2)), wire.Relay(1, 0, StepResult(1, 2, {0: 5})), wire.Launch(1, {0: None})]
# In MessagePack: the longest list, map, string and bytes, deep nesting, and bytes that are no UTF-8.
CLAIMS = [bytes([kind]) + b"\xff" * 4 for kind in (0xDD, 0xDF, 0xDB, 0xC6)] + [
    b"\x91" * 9999,
    b"\xa2\xff\xfe",
]


def mangled(rng):
    body = bytearray(msgspec.msgpack.encode(rng.choice([JOIN, JOIN, wire.Ping(), *GREETINGS, *LATER])))
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(body) + 1)
        body[at : at + rng.choice([0, 1, 1, 9])] = rng.choice([rng.randbytes(1), b"", rng.choice(CLAIMS)])
    return HEADER.pack(rng.choice([len(body)] * 9 + [rng.getrandbits(32), 0])) + body


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@contextlib.asynccontextmanager
async def listening(facts):
    head = Head(TOKEN, facts, range(1, 2), lambda: None)
    port = await head.listen("127.0.0.1", 0)
    try:
        yield head, port
    finally:
        head.close(None)


@contextlib.asynccontextmanager
async def impostor(config, speak):
    """A node whose head is played by `speak`."""

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            await speak(writer)
            writer.write_eof()
            await reader.read()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield _Node(replace(config, master_port=server.sockets[0].getsockname()[1]), 1, TOKEN, 1)


@pytest.fixture
def config(checkpoint):
    return EngineConfig(model=str(checkpoint("gpt2-48")), device="cpu")


def test_frames_survive_any_split():
    messages, rng = [*LATER, wire.Relay(1, 0, Heartbeat(2**63)), wire.Ping()], random.Random(0)

    async def run():
        ours, theirs = socket.socketpair()
        channel = Channel(*await asyncio.open_unix_connection(sock=ours), wire.FromHead | wire.FromNode)
        with theirs:
            for message in messages:
                receiving, data = asyncio.create_task(channel.receive()), frame(message)
                while data:
                    data = data[theirs.send(data[: rng.randint(1, 5)]) :]
                    await asyncio.sleep(0)
                assert await receiving == message
            theirs.send(frame(messages[0])[:-1])
        assert await channel.receive() is None
        channel.close()

    asyncio.run(run())


def test_no_stranger_joins_or_disturbs_the_head(caplog):
    rng, plain = random.Random(0), msgspec.msgpack.encode(JOIN)
    # Every claim in every place, as far as the limit of a greeting allows.
    bodies = [plain[:at] + claim for at in range(len(plain)) for claim in CLAIMS[:2]]
    attempts = [b"GET / HTTP/1.1\r\n\r\n", *(HEADER.pack(len(body)) + body for body in bodies)]
    attempts += [mangled(rng) + mangled(rng) for _ in range(CASES)]

    async def run():
        async with listening({}) as (head, port):
            for attempt in attempts:
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                    writer.write(attempt)
                    writer.write_eof()
                    assert b"Welcome" not in await asyncio.wait_for(reader.read(), 20)
                assert not head.hosts

    with little_memory():
        asyncio.run(run())
    assert {record.name for record in caplog.records} == {"yoke.cluster.head"}  # asyncio logs what escapes


def test_no_impostor_is_joined_and_its_words_stay_text(config):
    rng = random.Random(0)
    scripts = [frame(wire.Dismiss(Failed("\x1b[2J", "a cause of a later version")))]
    scripts += [mangled(rng) for _ in range(CASES)]

    async def speak(writer):
        writer.write((frame(GREETINGS[0]) if len(scripts) % 3 else mangled(rng)) + scripts.pop())

    async def run():
        async with impostor(config, speak) as node:
            while scripts:
                with pytest.raises((StartError, OSError)) as caught:
                    await node._join()
                assert str(caught.value).isprintable() and len(getattr(caught.value, "__notes__", [])) in (
                    0,
                    2,
                )

    with little_memory():
        asyncio.run(run())


def test_pings_do_not_draw_out_a_handshake(config, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_SECONDS", 0.1)

    async def speak(writer):
        while not writer.is_closing():
            writer.write(frame(wire.Ping()))
            await asyncio.sleep(0.01)

    async def run():
        async with impostor(config, speak) as node:
            with pytest.raises(ConnectionAbortedError, match="not Yoke's head"):
                await asyncio.wait_for(node._join(), 20)

    asyncio.run(run())


def test_a_node_that_differs_is_refused_by_name(checkpoint, config, tmp_path, monkeypatch, caplog):
    folder = checkpoint("gpt2-48")
    retrained = shutil.copytree(folder, tmp_path / "retrained")
    weights = bytearray((retrained / "model.safetensors").read_bytes())
    weights[len(weights) // 3] ^= 1
    (retrained / "model.safetensors").write_bytes(weights)

    async def refusal(port, message, rank=1, **settings):
        with pytest.raises(StartError, match=message) as caught:
            await _Node(replace(config, master_port=port, **settings), rank, TOKEN, 1)._join()
        assert message in caplog.text
        return caught.value.cause

    async def run():
        async with listening(gather_facts(config, folder, defaults=True)) as (_, port):
            assert {
                await refusal(port, "the checkpoint's weights", model=str(retrained)),
                await refusal(port, "the checkpoint's config.json", model=str(checkpoint("llama-80"))),
                await refusal(port, "--dtype is float32 on the node, but auto on the head", dtype="float32"),
                await refusal(port, "--node-rank 2 is not among", rank=2),
                await refusal(port, "--tool-call-parser", tool_call_parser="Yoke's version is"),
            } == {"node-refused"}
            monkeypatch.setattr("yoke.cluster.facts.__version__", "9.9")
            assert await refusal(port, "Yoke's version is 9.9 on the node") == "node-version-skew"

    asyncio.run(run())
