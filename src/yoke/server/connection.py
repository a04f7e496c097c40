"""uvicorn's HTTP/1.1 connection, with two gaps of its parser closed."""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_HEADER_BYTES = 2**20


class Connection(HttpToolsProtocol):
    """httptools keeps headers of any size, and drops the body of a request that offers another protocol.

    Java's HTTP client offers HTTP/2 in that way by default.
    """

    _header_bytes = 0  # received since the last piece of a body, so trailers count too

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._header_bytes += len(data)
        try:
            while data:
                data = self._parse(bytes(data))
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP/1.1.")
            return
        if self._header_bytes > MOST_HEADER_BYTES:
            self.send_400_response(f"The URL and headers are over the limit of {MOST_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._header_bytes = 0
            super().on_message_complete()

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again: a request without its offer, and all that followed."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            kept = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            if len(kept) == len(self.headers):  # the method is CONNECT
                raise httptools.HttpParserError from None
            version = self.parser.get_http_version().encode()
            first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([first, *kept, b"", data[offer.args[0] :]])
        return b""
