"""What a healthy server looks like from outside."""

import json
import re
import select
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from checkpoints import llama
from folders import SMOL
from serving import serving


def test_models_lists_every_name(server):
    models = server.client.models.list().data
    assert [(model.id, model.root, model.max_model_len) for model in models] == [
        ("smol", SMOL, 512),
        ("alias", SMOL, 512),
    ]
    assert server.client.models.retrieve("alias").id == "alias"


def test_no_cors_headers_are_sent(server):
    headers = {"Origin": "http://127.0.0.1:1", "Access-Control-Request-Method": "POST"}
    for method, path in (("GET", "/health"), ("OPTIONS", "/v1/completions")):
        with closing(server.open(path, method=method, headers=headers)) as connection:
            assert connection.getresponse().getheader("access-control-allow-origin") is None


@pytest.mark.parametrize("name", ["server", "proxied"], ids=["one rank", "two ranks"])
def test_only_the_api_port_listens(request, name):
    server = request.getfixturevalue(name)
    processes = [psutil.Process(server.process.pid), *server.workers()]
    sockets = [each for process in processes for each in process.net_connections()]
    assert [tuple(each.laddr) for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", server.port)]


def test_health_and_streams_go_on_while_a_huge_text_is_tokenized(server):
    with closing(server.open("/tokenize", {"prompt": "a b c d " * 200_000})) as huge:
        rounds = 0
        while not select.select([huge.sock], [], [], 0)[0]:
            assert server.call("/health")[0] == 200
            assert server.stream("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
            rounds += 1
        assert json.load(huge.getresponse())["count"] == 800_001
    assert rounds > 2  # a blocked loop would allow one before it and one after


def test_a_long_prompt_is_scored_without_holding_all_its_logits(tmp_path):
    def peak(worker):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1])

    tokens, vocabulary = 1000, 2**17
    llama(32, 1, 1, 32, 32, layers=1, vocab_size=vocabulary, tie_word_embeddings=True).save_pretrained(
        tmp_path
    )
    with serving(tmp_path, "--load-format", "dummy", "--max-num-batched-tokens", 1024) as server:
        [worker] = server.workers()
        before = peak(worker)
        body = {"prompt": [5] * tokens, "max_tokens": 0, "echo": True, "logprobs": 1}
        [choice] = server.call("/v1/completions", body)[1]["choices"]
        assert len(choice["logprobs"]["token_logprobs"]) == tokens
        assert peak(worker) - before < 4 * tokens * vocabulary / 2
