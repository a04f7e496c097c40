"""One worker process on this host."""

import asyncio
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

from yoke.cluster.channel import Channel
from yoke.protocol import Command, Failed, Report


class WorkerProcess:
    """Started by exec, so the user's script needs no `__main__` guard and nothing is forked."""

    def __init__(
        self, process: subprocess.Popen[bytes], channel: Channel, hear: Callable[[Report], None]
    ) -> None:
        self._process, self._channel = process, channel
        self._listener = asyncio.create_task(self._listen(hear))

    @classmethod
    async def start(cls, hear: Callable[[Report], None]) -> "WorkerProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            channel = Channel(*await asyncio.open_unix_connection(sock=ours), Report)
            process = subprocess.Popen(
                # -P: a file in the working directory must not shadow a module.
                [sys.executable, "-P", "-m", "yoke.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent, which decides when workers stop
            )
        return cls(process, channel, hear)

    def send(self, command: Command) -> None:
        self._channel.send(command)

    def stop(self) -> None:
        """A worker holds nothing worth saving."""
        self._listener.cancel()
        self._process.kill()
        self._process.wait()
        self._channel.close()

    async def _listen(self, hear: Callable[[Report], None]) -> None:
        while report := await self._channel.receive():
            hear(report)
        status = self._process.wait()
        ending = (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )
        hear(Failed(f"The worker (pid {self._process.pid}) {ending}."))
