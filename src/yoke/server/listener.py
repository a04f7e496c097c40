"""The API's port. It is bound first, so that a taken one fails at once, but refuses connections
until they can be answered: a download may come between the two.
"""

import errno
import socket

from yoke.errors import StartError


def bind(host: str, port: int) -> socket.socket:
    try:
        # A name such as localhost may have both kinds of address, and every client tries IPv4.
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _unusable(host, port, error) from None
    return listener


def listen(listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # of two servers launched together, both can bind
        raise _unusable(host, port, error) from None


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def _unusable(host: str, port: int, error: Exception) -> StartError:
    cause = "port-in-use" if getattr(error, "errno", 0) == errno.EADDRINUSE else "bad-setting"
    return StartError(f"Cannot listen on {host}:{port}: {error}.", cause)
