"""From URLs to the bytes of files. A client's URL must not open the server's own network to it."""

import asyncio
import binascii
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

import aiohttp

from yoke.errors import RequestError
from yoke.frontend import limits
from yoke.version import __version__

_NAT64, _GLOBAL_UNICAST = ip_network("64:ff9b::/96"), ip_network("2000::/3")
# Special all the same: the IETF's block, which some Pythons call global, and Azure's service for its guests.
_NOT_PUBLIC = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))
_BASE64 = bytes.maketrans(b"-_", b"+/")
# Not by `unquote`, which takes fifty bytes of memory for each escape.
_ESCAPES = {form % byte: bytes([byte]) for byte in b"+/= \r\n" for form in (b"%%%02x", b"%%%02X")}


class _PrivateAddressError(OSError):
    """An `OSError`, so that the host's other addresses are still tried."""


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        # These forms carry an IPv4 address, which is where their packets end up.
        inner = (
            IPv4Address(address.packed[-4:])
            if address in _NAT64
            else address.ipv4_mapped or address.sixtofour
        )
        return is_public(str(inner)) if inner else address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast and all(address not in net for net in _NOT_PUBLIC)


def read_urls(urls: dict[int, str], allow_private: bool) -> dict[int, bytes]:
    """The file at each URL, by the image's number. All are fetched at once, under one deadline."""
    download = _Download(allow_private)
    files, remote = {}, {}
    for number, url in urls.items():
        scheme = url[:64].lstrip().partition(":")[0].lower()
        if scheme == "data":
            files[number] = _inline(number, url)
            download.count(number, len(files[number]), len(files[number]))
        elif scheme in ("http", "https"):
            remote[number] = url.strip()
        else:
            raise RequestError(f"Image {number} must be a data:, http: or https: URL, not {url[:50]!r}.")
    if remote:
        with ThreadPoolExecutor(1, "yoke-fetch") as pool:  # a notebook's thread has a running loop
            files |= pool.submit(download.run, remote).result()
    return files


def _inline(number: int, url: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError("it must begin like data:image/png;base64,")
        # Line breaks, escapes, the URL-safe letters and missing padding all occur.
        letters = payload.encode("ascii")
        for escape, letter in _ESCAPES.items() if "%" in payload else ():
            letters = letters.replace(escape, letter)
        letters = letters.translate(_BASE64, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except ValueError as error:
        raise RequestError(f"Image {number} is not a valid data URL in base64: {error}") from None


def _public_socket(info: tuple[Any, ...]) -> socket.socket:
    """Every connection gets its socket here, a redirect's too, for the very address that it will use."""
    family, kind, protocol, _, address = info
    if not is_public(address[0]):
        raise _PrivateAddressError(0, "the address is not public (see --allow-private-media)")
    return socket.socket(family, kind, protocol)


class _Download:
    def __init__(self, allow_private: bool) -> None:
        self._allow_private = allow_private
        self._total = 0

    def count(self, number: int, size: int, new: int) -> None:
        """An image is at least `size` bytes long, and `new` more have come."""
        self._total += new
        if size > limits.MAX_IMAGE_BYTES:
            raise RequestError(f"Image {number} is larger than the limit of {limits.MAX_IMAGE_BYTES} bytes.")
        if self._total > limits.MAX_PROMPT_IMAGE_BYTES:
            raise RequestError(
                f"Together the images are larger than the limit of {limits.MAX_PROMPT_IMAGE_BYTES} bytes."
            )

    def run(self, urls: dict[int, str]) -> dict[int, bytes]:
        loop = asyncio.new_event_loop()  # `asyncio.run` would wait for a name server past the deadline
        try:
            return loop.run_until_complete(self._fetch_all(urls))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            loop.close()

    async def _fetch_all(self, urls: dict[int, str]) -> dict[int, bytes]:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=None if self._allow_private else _public_socket),
            headers={"User-Agent": f"yoke/{__version__}", "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        async with session, asyncio.TaskGroup() as group:
            tasks = {
                number: group.create_task(self._fetch(session, number, url)) for number, url in urls.items()
            }
        return {number: task.result() for number, task in tasks.items()}

    async def _fetch(self, session: aiohttp.ClientSession, number: int, url: str) -> bytes:
        data = bytearray()
        try:
            async with (
                asyncio.timeout(limits.FETCH_SECONDS),
                session.get(url, max_redirects=limits.MAX_REDIRECTS + 1, raise_for_status=True) as response,
            ):
                self.count(number, response.content_length or 0, 0)
                async for chunk in response.content.iter_chunked(2**16):
                    data += chunk
                    self.count(number, len(data), len(chunk))
        except RequestError:
            raise
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise RequestError(
                f"Cannot fetch image {number} from {url!r:.200}: {_cause(error):.300}."
            ) from None
        return bytes(data)


def _cause(error: Exception) -> str:
    match error:
        case TimeoutError():
            return f"it took longer than the limit of {limits.FETCH_SECONDS} seconds"
        case aiohttp.TooManyRedirects():
            return f"it redirects more than {limits.MAX_REDIRECTS} times"
        case aiohttp.RedirectClientError():
            return "it redirects to something other than an http: or https: URL"
        case aiohttp.ClientResponseError(status=status, __cause__=None):
            return f"the server answered with status {status}"
        case aiohttp.ClientResponseError() | aiohttp.ClientPayloadError():
            return "the server's answer is broken or cut short"
        case ValueError() if not isinstance(error, OSError):
            return "the URL is not valid"
    return str(error)
