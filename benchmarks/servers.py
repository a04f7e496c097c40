"""Starts `yoke serve` for a benchmark, and talks to it with a client that costs little."""

import asyncio
import json
import os
import socket
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

YOKE = [sys.executable, "-m", "yoke"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def server(*arguments: object, **variables: str) -> Iterator[tuple[int, psutil.Popen]]:
    """The port and the process of a healthy server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*YOKE, "serve", *map(str, arguments), "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, env=os.environ | variables, stderr=log)
        try:
            while not _answers(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.02)
            yield port, process
        finally:
            if process.poll() is None:
                process.terminate()
            process.wait()


def _answers(port: int) -> bool:
    try:
        _DIRECT.open(f"http://127.0.0.1:{port}/health").close()
    except OSError:
        return False
    return True


async def post(port: int, path: str, body: dict[str, Any]) -> bytes:
    """The whole response, unparsed."""
    payload = json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(payload)}"
    writer.write(f"{head}\r\nContent-Type: application/json\r\n\r\n".encode() + payload)
    response = await reader.read()
    writer.close()
    assert response.startswith(b"HTTP/1.1 200"), response[:1000]
    return response
