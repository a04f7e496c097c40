"""Typed messages over a stream. Sending never blocks, so a stuck peer cannot stall the sender."""

import asyncio
from typing import Any

import msgspec

from yoke.protocol import HEADER, frame


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader, self._writer = reader, writer
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def send(self, message: msgspec.Struct) -> None:
        if not self._writer.is_closing():  # `receive` tells of the loss
            self._writer.write(frame(message))

    async def receive(self, most_bytes: int = 2**32) -> Any:
        """The next message, or None if the stream has ended or holds something else."""
        try:
            (length,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if length > most_bytes:
                return None
            return self._decoder.decode(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, OSError, ValueError, RecursionError):
            return None

    def close(self) -> None:
        self._writer.transport.abort()
