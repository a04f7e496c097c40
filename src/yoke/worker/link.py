"""A worker's end of its control socket."""

import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec

from yoke.protocol import HEADER, Command, Heartbeat, Masks, Notice, Pixels, Report, Station, Step, frame

Expected = TypeVar("Expected", bound=Command | Station)


class Link:
    """The worker exits as soon as the socket closes, whatever it is doing, so none is left behind."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._decoder = msgspec.msgpack.Decoder(Command | Station)
        self._sending = threading.Lock()
        # Read, and not yet asked for:
        self._commands: deque[Command | Station] = deque()
        self._notices: dict[str, bytes] = {}
        self._pixels: dict[bytes, bytes] = {}
        self._masks: dict[int, dict[int, list[bytes]]] = {}
        # Until there is a back end to ask, progress is this thread's processor time: imports, reading
        # and compiling all take some, however slow they are, and waiting for another rank takes none.
        clock = time.pthread_getcpuclockid(threading.get_ident())
        self.progress: Callable[[], int] = partial(time.clock_gettime_ns, clock)
        threading.Thread(target=self._beat, name="yoke-link", daemon=True).start()

    def receive(self, kind: type[Expected]) -> Expected:
        while not self._commands:
            self._next()
        command = self._commands.popleft()
        assert isinstance(command, kind), f"expected {kind.__name__}, not {type(command).__name__}"
        return command

    def pending(self) -> bool:
        """Whether a command is there to be received."""
        while not self._commands and self.listen(0):
            pass
        return bool(self._commands)

    def listen(self, milliseconds: int) -> bool:
        """Read one message, if it begins to arrive in time."""
        if arriving := bool(self._readable.poll(milliseconds)):
            self._next()
        return arriving

    def masks(self, step: int) -> dict[int, list[bytes]]:
        """A step's, by row. More are added as they are read. Those of earlier steps are dropped."""
        self._masks = {number: masks for number, masks in self._masks.items() if number >= step}
        return self._masks.setdefault(step, {})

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
            self._next()
            assert not self._commands, f"{type(self._commands[0]).__name__} came during the rendezvous"
        return self._notices[key]

    def _next(self) -> None:
        (length,) = HEADER.unpack(self._read(HEADER.size))
        match message := self._decoder.decode(self._read(length)):
            case Step():
                message.pixels, self._pixels = self._pixels, {}
                self._commands.append(message)
            case Pixels():
                self._pixels[message.digest] = message.pixels
            case Masks():
                self._masks.setdefault(message.step, {}).update(message.rows)
            case Notice():
                self._notices[message.key] = message.value
            case _:
                self._commands.append(message)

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
