"""Typed messages over a stream. Sending never blocks, so a stuck peer cannot stall the sender."""

import asyncio
from typing import Any

import msgspec

from yoke.protocol import HEADER, frame


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader, self._writer = reader, writer
        self.expect(incoming)

    def expect(self, incoming: Any, most_bytes: int = 2**32) -> None:
        """From now on, anything but a message of these types and this size ends the stream."""
        self._decoder, self._most_bytes = msgspec.msgpack.Decoder(incoming), most_bytes

    def send(self, message: msgspec.Struct) -> None:
        if not self._writer.is_closing():  # `receive` tells of the loss
            self._writer.write(frame(message))

    async def receive(self) -> Any:
        """The next message, or None if the stream has ended or holds something else."""
        try:
            (length,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if length > self._most_bytes:
                return None
            return self._decoder.decode(await self._reader.readexactly(length))
        except (EOFError, OSError, msgspec.DecodeError, UnicodeError, RecursionError):
            return None

    def close(self) -> None:
        self._writer.transport.abort()
