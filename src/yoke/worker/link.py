"""A worker's end of its control socket."""

import os
import select
import socket
import threading
from typing import TypeVar

import msgspec

from yoke.protocol import HEADER, Command, Report, frame

Expected = TypeVar("Expected", bound=Command)


class Link:
    """The worker exits as soon as the socket closes, whatever it is doing, so none is left behind."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self._decoder = msgspec.msgpack.Decoder(Command)
        threading.Thread(target=self._watch, name="yoke-link", daemon=True).start()

    def receive(self, kind: type[Expected]) -> Expected:
        (length,) = HEADER.unpack(self._read(HEADER.size))
        command = self._decoder.decode(self._read(length))
        assert isinstance(command, kind), f"expected {kind.__name__}, not {type(command).__name__}"
        return command

    def send(self, report: Report) -> None:
        try:
            self._socket.sendall(frame(report))
        except ConnectionError:
            os._exit(0)

    def _read(self, length: int) -> bytes:
        try:
            data = self._reader.read(length)
        except ConnectionError:
            data = b""
        if len(data) < length:
            os._exit(0)
        return data

    def _watch(self) -> None:
        closed = select.poll()
        closed.register(self._socket, select.POLLRDHUP)
        closed.poll()
        os._exit(0)
