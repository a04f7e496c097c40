"""A real `yoke serve` process on a free loopback port, and plain ways to talk to it."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import openai
import psutil

YOKE = [sys.executable, "-m", "yoke"]
TOKEN = {"YOKE_CLUSTER_TOKEN": "a secret"}


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log_path: Path
    api_key: str | None
    host: str = "127.0.0.1"
    uds: Path | None = None

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    @property
    def log(self):
        """Everything that the server and its workers have printed so far."""
        return self.log_path.read_text(errors="replace")

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.api_key or "none", max_retries=0)

    def workers(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        return [process for process in family if not _tries_grammars(process)]

    def open(self, path, body=None, *, method=None, headers=None):
        """Send a request, and return the connection with its response unread. Bytes are sent as they are."""
        if headers is None:
            headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection(self.host, self.port, timeout=120)
        if self.uds:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self.uds))
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, path, body=None, **options):
        """The status and the JSON of a whole response."""
        with closing(self.open(path, body, **options)) as connection:
            response = connection.getresponse()
            data = response.read()
        return response.status, strict_json(data) if data else None

    def stream(self, path, body):
        """The events of a streamed response."""
        with closing(self.open(path, body | {"stream": True})) as connection:
            return read_events(connection.getresponse())

    def wait_healthy(self, timeout=240):
        """Returns the error messages that /health gave on the way."""
        deadline, messages = time.monotonic() + timeout, set()
        while True:
            with suppress(ConnectionError):
                status, body = self.call("/health")
                if status == 200:
                    return messages
                messages.add(body["error"]["message"])
            assert self.process.poll() is None, f"The server exited:\n{self.log}"
            assert time.monotonic() < deadline, f"The server did not become healthy:\n{self.log}"
            time.sleep(0.05)


@contextmanager
def serving(*args, api_key=None, env=None, wait=True, before=(), command=(*YOKE, "serve"), port=None):
    """Run `yoke serve ARGS`. With `wait`, it is healthy on entry. It has ended on exit."""
    port = port or free_port()
    command = [*before, *command, *map(str, args), "--port", str(port)]
    command += ["--api-key", api_key] if api_key else []
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        try:
            server = Server(process, port, Path(log.name), api_key)
            if wait:
                server.wait_healthy()
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(20)
            finally:
                process.kill()


@contextmanager
def node(*args, env=TOKEN, before=()):
    """Run a headless node. Its process has a `log` method."""
    with tempfile.NamedTemporaryFile() as log:
        command = [*before, *YOKE, "serve", "--headless", *map(str, args)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | env)
        process.log = Path(log.name).read_text
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def _tries_grammars(process):
    with suppress(psutil.NoSuchProcess):
        return any(word.endswith("grammar_trial.py") for word in process.cmdline())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def strict_json(data):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


def read_events(response):
    """The rest of a stream, as JSON objects. It must end with [DONE]."""
    assert response.status == 200, response.read()
    payloads = [line[6:] for line in response.read().split(b"\n") if line.startswith(b"data: ")]
    assert payloads[-1] == b"[DONE]"
    return [strict_json(payload) for payload in payloads[:-1]]


def eventually(condition, timeout=10):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def all_end(processes, timeout=10):
    """Whether the processes end in time. An orphan that nobody reaps counts as ended."""

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(ended, processes)), timeout)
