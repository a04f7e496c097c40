"""The API's port. It is owned from the start, but refuses connections until they can be answered."""

import socket

from yoke.errors import StartError


def reserve(host: str, port: int) -> socket.socket:
    try:
        # A name such as localhost may have both kinds of address, and every client tries IPv4.
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        )
        listener = socket.socket(family, kind, protocol)
        _allow_reuse(listener, True)  # of a port whose last connections are still in TIME_WAIT
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise StartError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None
    _allow_reuse(listener, False)  # or a second server could bind it too, until this one listens
    return listener


def listen(listener: socket.socket) -> None:
    _allow_reuse(listener, True)
    listener.listen()


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def _allow_reuse(listener: socket.socket, allow: bool) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, allow)
