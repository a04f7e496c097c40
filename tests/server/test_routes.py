"""The routes beside the completions."""

import json
import re
from contextlib import closing

import jsonschema
import openai
import pytest
from serving import eventually

import yoke

PROMPT = "The capital of France is"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Ça va? 🦩"}]


def test_generate_gives_the_prompt_and_each_completion_whole_or_growing(server):
    body = {"prompt": PROMPT, "n": 2, "seed": 4, "max_tokens": 5, "ignore_eos": True}
    texts = [PROMPT + choice["text"] for choice in server.call("/v1/completions", body)[1]["choices"]]
    assert server.call("/generate", body) == (200, {"text": texts})
    with closing(server.open("/generate", body | {"stream": True})) as connection:
        lines = [json.loads(line)["text"] for line in connection.getresponse()]
    assert len(lines) > 1 and lines[-1] == texts
    assert all(whole.startswith(part) for line in lines for part, whole in zip(line, texts, strict=True))


def test_generate_takes_what_old_clients_send_and_grammars(server):
    old = {"prompt": PROMPT, "n": 1, "best_of": 1, "use_beam_search": False, "temperature": 0.0}
    assert server.call("/generate", old | {"max_tokens": 1})[1] == {"text": [f"{PROMPT} Paris"]}
    assert server.call("/generate", old | {"guided_choice": [" Rome"]})[1] == {"text": [f"{PROMPT} Rome"]}


def test_tokenize_and_detokenize_agree_with_transformers(server, reference):
    text = "Ça va 🦩<|im_end|>" * 200  # longer than the context, since clients count in order to cut
    ids = reference.encode(text)
    assert server.call("/tokenize", {"prompt": text, "return_token_strs": True})[1] == {
        "count": len(ids),
        "max_model_len": 512,
        "tokens": ids,
        "token_strs": reference.convert_ids_to_tokens(ids),
    }
    assert server.call("/detokenize", {"tokens": ids, "model": "alias"}) == (200, {"prompt": text})
    assert server.call("/tokenize", {"prompt": ""})[1]["tokens"] == []
    assert server.call("/detokenize", {"tokens": []})[1] == {"prompt": ""}


@pytest.mark.parametrize("add", [True, False])
def test_tokenize_renders_messages_as_chat_does(server, reference, add):
    body = {"messages": MESSAGES, "add_generation_prompt": add}
    expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=add)["input_ids"]
    chat = server.call("/v1/chat/completions", body | {"max_tokens": 1, "return_token_ids": True})[1]
    assert server.call("/tokenize", body)[1]["tokens"] == expected == chat["prompt_token_ids"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/generate", {}, "prompt"),
        ("/generate", {"prompt": ""}, "prompt"),
        ("/generate", {"prompt": "a", "top_p": 2}, "top_p"),
        ("/generate", {"prompt": "a", "use_beam_search": True}, "use_beam_search"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": MESSAGES}, "prompt"),
        ("/tokenize", {"messages": [{}]}, "messages"),
        ("/tokenize", {"messages": MESSAGES, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
    ],
)
def test_a_bad_field_is_named(server, path, body, param):
    status, reply = server.call(path, body)
    assert (status, reply["error"]["param"]) == (400, param)


def test_version_ping_and_load(server):
    assert server.call("/version") == (200, {"version": yoke.__version__})
    assert server.call("/ping") == server.call("/ping", b"") == (200, None)
    body = {"prompt": "Hi", "n": 40, "max_tokens": 500, "ignore_eos": True, "stream": True}
    assert eventually(lambda: server.call("/load")[1] == {"server_load": 0})
    with closing(server.open("/v1/completions", body)) as connection:
        response = connection.getresponse()
        assert server.call("/load")[1] == {"server_load": 40}
        response.close()
    assert eventually(lambda: server.call("/load")[1] == {"server_load": 0})


def test_a_route_of_vllm_that_is_absent_says_why(server):
    with pytest.raises(openai.NotFoundError, match="no embedding"):
        server.client.embeddings.create(model="smol", input="Hi")
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        server.client.responses.retrieve("resp_1")


def test_openapi_describes_the_bodies_that_the_server_takes(server):
    document = server.call("/openapi.json")[1]
    references = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert references <= document["components"]["schemas"].keys()
    assert (
        document["paths"]["/health"]["get"]["security"] == [] != document["paths"]["/load"]["get"]["security"]
    )
    for path, good, bad in [
        ("/v1/completions", {"prompt": [1], "logprobs": 1}, {"logprobs": True}),
        ("/v1/chat/completions", {"messages": MESSAGES, "logprobs": True}, {"logprobs": 1}),
        ("/generate", {"prompt": "a", "stop": ["b"], "stream": None}, {"top_k": 0.5}),
        ("/detokenize", {"tokens": [1]}, {"tokens": ["a"]}),
    ]:
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        for body, valid in ((good | {"max_tokens": 1}, True), (good | bad, False), ({}, False)):
            assert validator.is_valid(body) == valid == (server.call(path, body)[0] == 200), (path, body)
