"""A worker's end of its control socket."""

import os
import select
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec

from yoke.protocol import HEADER, Command, Heartbeat, Notice, Report, Station, frame

Expected = TypeVar("Expected", bound=Command | Station)


class Link:
    """The worker exits as soon as the socket closes, whatever it is doing, so none is left behind."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._decoder = msgspec.msgpack.Decoder(Command | Station)
        self._sending = threading.Lock()
        self._notices: dict[str, bytes] = {}
        # Until there is a back end to ask, progress is this thread's processor time: imports, reading
        # and compiling all take some, however slow they are, and waiting for another rank takes none.
        clock = time.pthread_getcpuclockid(threading.get_ident())
        self.progress: Callable[[], int] = partial(time.clock_gettime_ns, clock)
        threading.Thread(target=self._beat, name="yoke-link", daemon=True).start()

    def receive(self, kind: type[Expected]) -> Expected:
        while (command := self._next()) is None:
            pass
        assert isinstance(command, kind), f"expected {kind.__name__}, not {type(command).__name__}"
        return command

    def pending(self) -> bool:
        """Whether a message has begun to arrive. Nothing is read ahead, so the socket knows."""
        return bool(self._readable.poll(0))

    def send(self, report: Report) -> None:
        try:
            with self._sending:
                self._socket.sendall(frame(report))
        except ConnectionError:
            os._exit(0)

    def post_notice(self, key: str, value: bytes) -> None:
        self.send(Notice(key, value))

    def read_notice(self, key: str) -> bytes:
        while key not in self._notices:
            command = self._next()
            assert command is None, f"{type(command).__name__} came during the rendezvous"
        return self._notices[key]

    def _next(self) -> Command | Station | None:
        """The next message, or None if it is a notice."""
        (length,) = HEADER.unpack(self._read(HEADER.size))
        message: Command | Station = self._decoder.decode(self._read(length))
        if not isinstance(message, Notice):
            return message
        self._notices[message.key] = message.value
        return None

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:  # a signal cuts a read short
            try:
                more = self._socket.recv(length - len(data), socket.MSG_WAITALL)
            except ConnectionError:
                more = b""
            if not more:
                os._exit(0)
            data += more
        return data

    def _beat(self) -> None:
        closed = select.poll()
        closed.register(self._socket, select.POLLRDHUP)
        while not closed.poll(1000):
            self.send(Heartbeat(self.progress()))
        os._exit(0)
