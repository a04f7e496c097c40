"""One worker process on this host."""

import asyncio
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

from yoke.cluster.channel import Channel
from yoke.protocol import Command, Failed, Report, Station


class WorkerProcess:
    """Started by exec, so the user's script needs no `__main__` guard and nothing is forked."""

    def __init__(
        self, station: Station, channel: Channel, theirs: socket.socket, hear: Callable[[Report], None]
    ) -> None:
        self.rank, self._channel = station.rank, channel
        self._process = subprocess.Popen(
            # -P: a file in the working directory must not shadow a module.
            [sys.executable, "-P", "-m", "yoke.worker", str(theirs.fileno())],
            pass_fds=[theirs.fileno(), station.memory],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the parent, which decides when workers stop
        )
        channel.send(station)
        self._listener = asyncio.create_task(self._listen(hear))

    @classmethod
    async def start(cls, station: Station, hear: Callable[[Report], None]) -> "WorkerProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            return cls(station, Channel(*await asyncio.open_unix_connection(sock=ours), Report), theirs, hear)

    def send(self, command: Command) -> None:
        self._channel.send(command)

    def kill(self) -> None:
        """A worker holds nothing worth saving."""
        self._listener.cancel()
        self._process.kill()
        self._channel.close()

    def wait(self) -> None:
        self._process.wait()

    async def _listen(self, hear: Callable[[Report], None]) -> None:
        while (report := await self._channel.receive()) is not None:
            hear(report)
        self._channel.close()  # which ends a worker that is alive, but has sent what cannot be read
        status = self._process.wait()
        ending = f"exited with status {status}"
        if status < 0:
            ending = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        hear(Failed(f"Worker {self.rank} (pid {self._process.pid}) {ending}."))
