"""Who may reach the server, and by which way."""

import asyncio
import json
import socket
import ssl
import subprocess
from contextlib import closing

import openai
import pytest
from folders import windows_file
from serving import eventually, serving
from starlette.responses import Response

from yoke.errors import StartError
from yoke.server.listener import Listener
from yoke.server.settings import ServerConfig
from yoke.server.sites import RefuseOtherSites

ORIGIN = "http://localhost:3000"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder with two certificates that sign themselves, and their keys."""
    folder = tmp_path_factory.mktemp("pem")
    for name in ("server", "client"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        names = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        subprocess.run(f"{command} {names}".split(), cwd=folder, check=True, capture_output=True)
    command = "openssl pkey -in server.key -aes128 -passout pass:word -out locked.key"
    subprocess.run(command.split(), cwd=folder, check=True)
    (folder / "notepad.pem").write_bytes(
        windows_file((folder / "server.crt").read_text() + "\n" + (folder / "server.key").read_text())
    )
    (folder / "junk").write_text("junk")
    return folder


def test_the_key_guards_everything_but_health_checks_and_the_page(server):
    guarded = {path.replace("{name}", "smol") for path in server.call("/openapi.json")[1]["paths"]}
    for path in ("/health", "/ping", "/", "/static/main.js"):
        guarded.discard(path)
        with closing(server.open(path, headers={})) as connection:
            assert connection.getresponse().status == 200
    assert {"/metrics", "/status", "/tokenize", "/generate"} < guarded
    for path in (*guarded, "/nothing", "/health/../metrics", "/static/../status", "/static/", "//status"):
        assert server.call(path, headers={})[0] == server.call(path, {}, headers={})[0] == 401, path
    assert "Unlike in vLLM, /metrics" in server.log and "Add --host 0.0.0.0" in server.log


def test_the_ways_to_send_the_key(server):
    for value in ("Bearer wrong", "Bearer secre", "Bearer é", "secret", "Basic secret", "Bearer "):
        status, body = server.call("/version", headers={"Authorization": value})
        assert (status, body["error"]["type"]) == (401, "AuthenticationError")
    assert server.call("/version", headers={"x-api-key": "wrong"})[0] == 401
    for headers in ({"Authorization": "bearer secret"}, {"X-Api-Key": "secret", "Authorization": "Bearer x"}):
        assert server.call("/version", headers=headers)[0] == 200


def test_an_offer_of_http_2_loses_no_body(server):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "x-api-key": server.api_key}
    with closing(server.open("/health")) as connection:
        connection.getresponse().read()
        for body in (
            b'{"prompt": "Hi"}',
            iter([b'{"prompt":', b'"Hi"}']),
            b'{"prompt": "Hi"}' + b" " * 2**21,
        ):
            connection.request("POST", "/tokenize", body, headers)
            assert json.load(connection.getresponse())["count"] == 1


def test_endless_headers_and_tunnels_are_refused(server):
    for start in (b"GET /", b"GET / HTTP/1.1\r\nName: ", b"CONNECT / HTTP/1.1\r\n\r\n"):
        with socket.create_connection((server.host, server.port), timeout=60) as client:
            client.sendall(start if start.endswith(b"\n") else start.ljust(2**20 + 1, b"a"))
            assert client.recv(12) == b"HTTP/1.1 400"


def test_a_prefix_may_be_there_or_not(proxied):
    for prefix in ("", "/llm/a"):
        assert proxied.call(f"{prefix}/health", headers={})[0] == 200
        assert proxied.call(f"{prefix}/v1/models", headers={})[0] == 401
        assert proxied.call(f"{prefix}/v1/models/")[1]["object"] == "list"
        assert proxied.call(f"{prefix}/v1/completions/", {"prompt": [1], "max_tokens": 1})[0] == 200
    assert proxied.call("/llm/ahealth")[0] == 404
    assert proxied.call("/openapi.json")[1]["servers"] == [{"url": "/llm/a"}]


def test_only_the_allowed_origins_get_cors_headers_and_a_preflight_needs_no_key(proxied):
    def answer(method, origin, **headers):
        options = {"method": method, "headers": {"Origin": origin} | headers}
        with closing(proxied.open("/llm/a/v1/models", **options)) as connection:
            response = connection.getresponse()
            return response.status, response.getheader("access-control-allow-origin")

    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert answer("OPTIONS", ORIGIN, **preflight) == (200, ORIGIN)
    assert answer("OPTIONS", "http://localhost:3001", **preflight) == (400, None)
    assert answer("OPTIONS", ORIGIN) == answer("GET", ORIGIN) == (401, ORIGIN)
    assert answer("GET", ORIGIN, Authorization=f"Bearer {proxied.api_key}") == (200, ORIGIN)


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        *((200, {"host": f"{name}:8000"}) for name in ("127.0.0.1", "[::1]", "LocalHost.", "gpu-box")),
        (200, {"host": "host.docker.internal:8000"}),
        (200, {"host": "proxy.example"}),
        (200, {"host": "listed.example:8000"}),
        *((403, {"host": f"{name}:8000"}) for name in ("a.example", "A.example.", "localhost.example")),
        (403, {"host": "127.0.0.1.example:8000"}),
        (403, {"origin": "https://a.example"}),
        (403, {"origin": "null", "content-type": "text/plain; application/json"}),
        (200, {"origin": "app://desktop", "content-type": "Application/JSON; charset=utf-8"}),
        (200, {"origin": "http://listed.example:8000"}),
    ],
)
def test_without_a_key_other_sites_pages_are_refused(status, headers):
    async def send(message):
        sent.append(message)

    app = RefuseOtherSites(Response(), ServerConfig(allowed_origins=("http://listed.example:8000",)), 8000)
    sent, pairs = [], [(name.encode(), value.encode()) for name, value in headers.items()]
    asyncio.run(app({"type": "http", "method": "POST", "path": "/generate", "headers": pairs}, None, send))
    assert sent[0]["status"] == status


def test_https_streams_to_a_client_with_a_certificate_and_to_no_other(checkpoint, pem):
    flags = ["--ssl-certfile", pem / "server.crt", "--ssl-keyfile", pem / "server.key"]
    flags += ["--ssl-ca-certs", pem / "client.crt", "--ssl-cert-reqs", 2, "--host", "localhost"]
    with serving(checkpoint("gpt2-48"), *flags, wait=False) as server:
        url = f"https://127.0.0.1:{server.port}"
        assert eventually(lambda: url in server.log, 120), server.log

        def complete(identity):
            context = ssl.create_default_context(cafile=pem / "server.crt")
            if identity:
                context.load_cert_chain(pem / f"{identity}.crt", pem / f"{identity}.key")
            transport = openai.DefaultHttpxClient(verify=context)
            with openai.OpenAI(
                base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=transport
            ) as client:
                request = {"model": "", "prompt": [1], "stream": True, "extra_body": {"ignore_eos": True}}
                return list(client.completions.create(**request))

        assert complete("client")[-1].choices[0].finish_reason == "length"
        for stranger in (None, "server"):
            with pytest.raises(openai.APIConnectionError):
                complete(stranger)
        with pytest.raises(ConnectionError):
            server.call("/health")
        assert "Traceback" not in server.log and "--host" not in server.log, server.log


def test_one_file_from_windows_may_hold_the_certificate_and_its_key(pem):
    with closing(Listener(ServerConfig(port=0, ssl_certfile=str(pem / "notepad.pem")))) as listener:
        assert listener.url.startswith("https://127.0.0.1:")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"ssl_certfile": "gone"}, "--ssl-certfile 'gone': No such file"),
        ({"ssl_certfile": ""}, "Cannot read --ssl-certfile"),
        ({"ssl_certfile": "server.crt", "ssl_keyfile": "."}, "--ssl-keyfile '.': Is a directory"),
        ({"ssl_certfile": "server.crt"}, "server.crt its private key"),
        ({"ssl_certfile": "junk", "ssl_keyfile": "server.key"}, "junk must hold a PEM certificate"),
        ({"ssl_certfile": "server.crt", "ssl_keyfile": "client.key"}, "mismatch"),
        ({"ssl_certfile": "server.crt", "ssl_keyfile": "locked.key"}, "passphrase"),
        ({"ssl_certfile": "notepad.pem", "ssl_ca_certs": "junk"}, "--ssl-ca-certs junk"),
        ({"ssl_certfile": "notepad.pem", "ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"ssl_keyfile": "server.key"}, "needs --ssl-certfile"),
        ({"allowed_origins": ("example.com",)}, "a scheme and a host"),
        ({"root_path": "http://localhost/llm"}, "must be a path"),
        ({"uds": "junk"}, "--uds junk"),
        ({"uds": "gone/api"}, "No such file"),
    ],
)
def test_a_bad_setting_stops_the_start_by_name(pem, monkeypatch, settings, words):
    monkeypatch.chdir(pem)
    with pytest.raises(StartError, match=words):
        Listener(ServerConfig(port=0, **settings))
    assert (pem / "junk").exists()
