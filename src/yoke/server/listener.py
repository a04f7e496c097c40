"""The API's socket. It is bound first, so that a taken port or a bad certificate fails at once, but refuses
connections until they can be answered: a download may come between the two.
"""

import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from yoke.errors import StartError
from yoke.server.settings import ServerConfig
from yoke.server.tls import tls_context


class Listener:
    def __init__(self, settings: ServerConfig) -> None:
        self.tls = tls_context(settings)
        self.loopback_port: int | None = None  # if it speaks plain HTTP to this machine alone
        self._path = settings.uds
        if self._path:
            self.socket = _bind_path(self._path)
            self.url, self.public = f"unix:{self._path}", False
        else:
            self.socket = bind(settings.host, settings.port)
            self.url = url(self.socket, "https" if self.tls else "http")
            address, port = self.socket.getsockname()[:2]
            self.public = not ipaddress.ip_address(address).is_loopback
            if not self.public and not self.tls:
                self.loopback_port = port

    def listen(self) -> None:
        with _explained(self.url, "port-in-use"):  # of two servers launched together, both can bind
            self.socket.listen()

    def close(self) -> None:
        self.socket.close()
        if self._path:
            _remove_if_stale(self._path)  # a successor may have taken the path during the drain


def bind(host: str | None, port: int) -> socket.socket:
    host = "127.0.0.1" if host is None else host
    with _explained(f"{host}:{port}", "port-in-use"):
        # A name such as localhost may have both kinds of address, and every client tries IPv4.
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        listener.bind(address)
    return listener


def url(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return (
        f"{scheme}://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{scheme}://{host}:{port}"
    )


def _bind_path(path: str) -> socket.socket:
    with _explained(f"--uds {path}", "bad-setting"):
        _remove_if_stale(path)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
    return listener


def _remove_if_stale(path: str) -> None:
    """A socket's file outlives its server, and keeps the next one from binding."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED:
            Path(path).unlink()


@contextmanager
def _explained(address: str, cause_if_taken: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = cause_if_taken if getattr(error, "errno", 0) == errno.EADDRINUSE else "bad-setting"
        raise StartError(f"Cannot listen on {address}: {error}.", cause) from None
