"""A web server for the engine to fetch from. A path is /ACTION/ARGUMENT."""

import gzip
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.reached.append(self.connection.getsockname()[0])
        _, action, argument = self.path.split("/", 2)
        with suppress(ConnectionError):
            getattr(self, action)(argument)

    def begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def file(self, name):
        self.server.release.wait()
        self.begin(200)
        self.wfile.write(self.server.files[name])

    def size(self, count):
        self.begin(200)
        self.wfile.write(bytes(int(count)))

    def claim(self, count):
        self.begin(200, Content_Length=count)

    def packed(self, count):
        self.begin(200, Content_Encoding="gzip")
        self.wfile.write(gzip.compress(bytes(int(count))))

    def status(self, code):
        self.begin(int(code))

    def to(self, url):
        self.begin(302, Location=url.replace("@", "://"))

    def hops(self, count):
        self.to("/size/3" if count == "1" else f"/hops/{int(count) - 1}")

    def drip(self, _):
        self.begin(200)
        while True:
            self.wfile.write(b"a")
            time.sleep(0.02)

    def log_message(self, *_):
        pass


@contextmanager
def web(host, tls=None):
    """`tls` is a file with a certificate and its key."""
    with ThreadingTCPServer((host, 0), Handler) as server:
        server.reached, server.port = [], server.server_address[1]
        server.files, server.release = {}, threading.Event()
        server.url = f"{'https' if tls else 'http'}://{host}:{server.port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()
