import json
from contextlib import closing

import openai
import pytest
from serving import read_events

from yoke.server.body import parse_body

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
}
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/cat.png"}}
DEEP = json.loads("[" * 70 + "]" * 70)

BOTH = {
    "temperature": [-1, "hot", True],
    "top_k": [0.01],
    "n": [0, 5_000_000],
    "max_tokens": [-1, 0],
    "stop": [[""], ["a"] * 100],
    "stop_token_ids": [[-1], [999999]],
    "logit_bias": [{"-1": 1}, {"999999": 1}, {"x": 1}],
    "priority": [2**63, 1.5],
    "stream_options": [3],
    "cache_salt": [7],
    "model": [5],
    "best_of": [3],
    "response_format": [{"type": "json_schema"}, {"type": "yaml"}],
    "guided_regex": ["a("],
    "guided_json": [{"type": "wizard"}],
    "structured_outputs": [{"choice": []}],
    "suffix": ["end"],
    "use_beam_search": [True],
    "bad_words": [[""]],
    "allowed_token_ids": [[999999]],
    "truncate_prompt_tokens": [0],
    "request_id": [5, "a" * 257],
    "multi_modal_data": [{"image": "a"}],
    "chat_template": ["{{ 1 }}"],
}
ONLY = {
    COMPLETIONS: {
        "prompt": [None, "", [""], [], [[]], [-1], [999999], [1, "a"], [[[1]]], 5, ["a"] * 3000],
        "logprobs": [21, True],
    },
    CHAT: {
        "messages": [
            None,
            [],
            "Hi",
            ["Hi"],
            [{"role": "user"}],
            [{"role": "wizard", "content": "Hi"}],
            [{"role": "user", "content": 5}],
            [{"role": "user", "content": [IMAGE]}],
            [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:,"}}]}],
            [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}],
        ],
        "tools": [
            [{"type": "function"}],
            [{"type": "web_search"}],
            [{"function": {"name": "a b"}}],
            [{"function": {"name": "f"}}] * 2,
            [{"function": {"name": "f", "parameters": 5}}],
            [{"function": {"name": "f", "description": "a" * 2**20}}],
            [{"function": {"name": "f", "parameters": {"a": DEEP}}}],
            [{"function": {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": "?"}}}}}],
        ],
        "tool_choice": ["required", "always", {"type": "function", "function": {"name": "f"}}],
        "functions": [[{}]],
        "documents": [[{"text": DEEP}]],
        "top_logprobs": [21, 2],
        "logprobs": [2],
        "max_completion_tokens": [0],
        "chat_template_kwargs": [{"chat_template": "{{ 1 }}"}, {"tokenize": True}],
        "continue_final_message": [True],
    },
}


def error_of(server, status, *request, **options):
    actual, body = server.call(*request, **options)
    assert actual == status, body
    assert set(body["error"]) == {"message", "type", "param", "code"} and body["error"]["code"] == status
    return body["error"]


@pytest.mark.parametrize("path", GOOD)
def test_a_bad_field_is_a_400_that_names_it_and_harms_no_other_request(server, path):
    bystander = {"prompt": "Once", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
    with closing(server.open(COMPLETIONS, bystander | {"stream": True})) as connection:
        for name, values in (BOTH | ONLY[path]).items():
            for value in values:
                error = error_of(server, 400, path, GOOD[path] | {"stream": True, name: value})
                assert (error["type"], error["param"]) == ("BadRequestError", name), error
        text = "".join(event["choices"][0]["text"] for event in read_events(connection.getresponse()))
    assert text == server.call(COMPLETIONS, bystander)[1]["choices"][0]["text"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": Infinity}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "finite"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": ' + b"[" * 100_000, "nested"),
        (b'{"prompt": [' + b"[]," * 2**19 + b"[]]}", "brackets; the limit"),
        (b'{"prompt": "' + b":" * 2**19 + b'"}', "colons; the limit"),
        (b'{"prompt": [' + b"1," * 2**22 + b"1, 1]}", "commas; the limit"),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_a_body_that_is_not_strict_json(server, body, words):
    assert words in error_of(server, 400, COMPLETIONS, body)["message"]


def test_the_limits_on_marks_are_above_real_use():
    ids = {"prompt": [[15339] * 1300] * 2048}  # as many ids as fit in 16 MiB
    dense_json = {"prompt": '{"a":[{"b":1}]},' * 2**17}  # a million tokens
    for body in (ids, dense_json):
        assert parse_body(json.dumps(body).encode()) == body


def test_a_prompt_over_the_context_gets_both_counts(server):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 512 .* 600 tokens"):
        server.client.completions.create(model="smol", prompt=[5] * 600)


def test_a_request_that_could_never_fit_the_queue_is_not_told_to_retry(server):
    assert (
        "max-num-queued-reqs"
        in error_of(server, 400, COMPLETIONS, {"prompt": ["a"] * 9, "n": 1000})["message"]
    )


def test_a_reply_that_would_be_huge_is_refused(server):
    body = {"prompt": [5] * 500, "n": 1000, "echo": True, "logprobs": 20}
    assert "would repeat" in error_of(server, 400, COMPLETIONS, body)["message"]


def test_huge_bodies(server):
    assert "limit" in error_of(server, 413, COMPLETIONS, {"prompt": "word " * 5_400_000})["message"]
    assert (
        "maximum context length"
        in error_of(server, 400, COMPLETIONS, {"prompt": "word " * 3_000_000})["message"]
    )
    with closing(server.open("/health")) as connection:  # with no length declared
        connection.getresponse().read()
        connection.request(
            "POST", CHAT, (b" " * 2**20 for _ in range(20)), {"Authorization": "Bearer secret"}
        )
        assert connection.getresponse().status == 413


def test_a_client_that_leaves_halfway_through_its_body_is_no_error(server):
    server.open(COMPLETIONS, b"{", headers={"Authorization": "Bearer secret", "Content-Length": "99"}).close()
    assert server.call("/health")[0] == 200 and "Traceback" not in server.log


def test_unknown_models_paths_and_methods(server):
    with pytest.raises(openai.NotFoundError, match="smol, alias; --served-model-name"):
        server.client.completions.create(model="other", prompt="Hi")
    assert error_of(server, 404, "/v1/nothing")["type"] == "NotFoundError"
    assert "GET /v1/completions" in error_of(server, 405, COMPLETIONS)["message"]
