"""Fetching. Every connection goes to this test's own server, on loopback or in a namespace of its own."""

import asyncio
import socket

import namespaces
import pytest
from website import web

from yoke import RequestError
from yoke.frontend import limits
from yoke.frontend.defaults import Defaults
from yoke.frontend.images.fetch import is_public, read_urls
from yoke.frontend.validator import Validator


@pytest.fixture
def site():
    with web("127.0.0.1") as server:
        yield server


def test_only_addresses_of_the_open_internet_are_public():
    private = """
        0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 168.63.129.16 169.254.1.1 172.16.0.1 192.0.0.192 192.168.1.1
        198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 64:ff9b::10.0.0.1
        64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1 fd00::1 fe80::1%lo fec0::1 ff0e::1
    """.split()  # noqa: SIM905
    public = ["11.22.33.44", "172.32.0.1", "2600::1", "::ffff:11.22.33.44", "64:ff9b::11.22.33.44"]
    assert list(filter(is_public, private + public)) == public


def test_urls_are_fetched_even_from_a_thread_with_a_running_loop(site):
    urls = {1: f"{site.url}/size/70000", 2: "data:;base64,YQ==", 3: f"HTTP{site.url[4:]}/hops/5"}

    async def notebook():
        return read_urls(urls, allow_private=True)

    assert asyncio.run(notebook()) == {1: bytes(70_000), 2: b"a", 3: bytes(3)}


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
def test_a_private_address_is_never_connected_to(site, host):
    with pytest.raises(RequestError, match=r"not public \(see --allow-private-media\)"):
        read_urls({1: f"http://{host}:{site.port}/size/3"}, allow_private=False)
    assert not site.reached


def test_a_proxy_in_the_environment_is_not_used(site, monkeypatch):
    with web("127.0.0.1") as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert read_urls({1: f"{site.url}/size/3"}, allow_private=True) == {1: bytes(3)}
    assert not proxy.reached


def test_a_text_model_fetches_nothing(site, tokenizer):
    validator = Validator(tokenizer, Defaults({}, None, frozenset()), 49152, 100, 0)
    with pytest.raises(RequestError, match="only text"):
        validator.requests([{"prompt": "Hi", "multi_modal_data": {"image": f"{site.url}/size/3"}}], None)
    assert not site.reached


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["status/404"], "status 404"),
        (["hops/6"], "more than 5 times"),
        (["to/file@/photo.png"], "other than an http"),
        (["claim/10"], "cut short"),
        (["claim/1001"], "Image 1 is larger than the limit"),
        (["size/3", "size/1001"], "Image 2 is larger than the limit"),
        (["packed/100000"], "larger than the limit"),
        (["size/900"] * 3, "Together"),
        (["drip/", "status/500"], "image 2 .* status 500"),
    ],
)
def test_a_failed_fetch_says_why(site, monkeypatch, paths, cause):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_PROMPT_IMAGE_BYTES", 2000)
    with pytest.raises(RequestError, match=cause):
        read_urls({number: f"{site.url}/{path}" for number, path in enumerate(paths, 1)}, allow_private=True)


@pytest.mark.parametrize("url", ["http://", "http:a", "http://[::1", "http://127.0.0.1:99999/"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(RequestError, match="not valid"):
        read_urls({1: url}, allow_private=False)


def test_a_server_that_keeps_dripping_meets_the_deadline(site, monkeypatch):
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.2)
    with pytest.raises(RequestError, match="took longer than the limit"):
        read_urls({1: f"{site.url}/drip/"}, allow_private=True)


@namespaces.needed
def test_neither_a_redirect_nor_a_name_leads_from_a_public_address_to_a_private_one(monkeypatch):
    public, lookup = "11.22.33.44", socket.getaddrinfo
    answers = iter([["127.0.0.1", public], ["127.0.0.1"]])  # of a name server that changes its mind

    def fickle(host, *rest, **options):
        hosts = next(answers) if host == "photos.test" else [host]
        return [entry for each in hosts for entry in lookup(each, *rest, **options)]

    with namespaces.two_hosts() as (name, _):
        namespaces.ip(f"-n {name} address add {public}/32 dev lo")
        with namespaces.inside(name), web("0.0.0.0") as site:
            monkeypatch.setattr(socket, "getaddrinfo", fickle)
            named = f"http://photos.test:{site.port}/size/3"
            assert read_urls({1: named}, allow_private=False) == {1: bytes(3)}
            for url in (named, f"http://{public}:{site.port}/to/http@{namespaces.HEAD}:{site.port}/size/3"):
                with pytest.raises(RequestError, match="not public"):
                    read_urls({1: url}, allow_private=False)
            assert site.reached == [public, public]
