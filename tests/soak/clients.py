"""The ways in which a client may treat its request."""

import http.client
import json
import socket
import struct
import time
from contextlib import contextmanager

from soak.replies import essence

PATIENCE = 240  # seconds, after which a silent request counts as lost


@contextmanager
def _sent(server, route, body, *, window=None, share=1):
    """`window` bounds the bytes that wait to be read, and `share` of the body is sent."""
    data = json.dumps(body).encode()
    connection = http.client.HTTPConnection(server.host, server.port)
    with socket.socket() as connection.sock:
        if window:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        connection.sock.settimeout(PATIENCE)
        connection.sock.connect((server.host, server.port))
        connection.request("POST", route, data[: int(share * len(data))], {"Content-Length": len(data)})
        yield connection


def read(server, route, body):
    with _sent(server, route, body) as connection, connection.getresponse() as response:
        return essence(route, body["stream"], response.status, response.read())


def read_slowly(server, route, body, rng):
    with _sent(server, route, body, window=2048) as connection, connection.getresponse() as response:
        data = b""
        for _ in range(3):
            time.sleep(rng.uniform(0, 0.3))
            data += response.read(rng.randint(1, 300))
        return essence(route, body["stream"], response.status, data + response.read())


def hang_up(server, route, body, rng):
    """While it sends, waits or reads, and half the time with a reset."""
    moment, reset = rng.choice(["sending", "waiting", "reading", "reading"]), rng.random() < 0.5
    with _sent(server, route, body, share=rng.random() if moment == "sending" else 1) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        if moment == "reading" and body["stream"]:
            with connection.getresponse() as response:
                response.read(rng.randint(1, 3000))
        else:
            time.sleep(rng.uniform(0, 0.1))
