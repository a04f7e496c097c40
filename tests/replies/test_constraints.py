"""Constraints over HTTP. Away from its scripts, the model draws any token that it may."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from dialects import WEATHER

COMPLETE = "/v1/completions"
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "none"}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


def test_openais_client_parses_replies_whole_and_streamed(server):
    request = CHAT | {"response_format": Cat, "seed": 1, "n": 2}
    whole = server.client.chat.completions.parse(**request)
    with server.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    cats = [choice.message.parsed for choice in whole.choices + streamed.choices]
    assert all(isinstance(cat, Cat) for cat in cats)
    assert cats[:2] == cats[2:]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": "[a-f]{5}"}}, "[a-f]{5}"),
        ({"structured_outputs": {"grammar": 'start: "a" ("b" | "c") "d"'}}, "a[bc]d"),
        ({"guided_grammar": 'root ::= "SELECT " [0-9]'}, r"SELECT \d"),
        ({"guided_choice": ["red", "green"]}, "red|green"),
        ({"guided_regex": "x{2,3}"}, "xxx?"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, r"\{.*"),
    ],
)
def test_every_field_constrains_a_completion(server, fields, pattern):
    status, body = server.call(COMPLETE, {"prompt": "Hi"} | fields)
    assert status == 200
    assert re.fullmatch(pattern, body["choices"][0]["text"], re.DOTALL)


def test_a_structural_tag_takes_over_at_its_trigger_after_the_reasoning(server):
    """The script thinks "Two and two." and says "It is four."."""
    structures = [{"begin": f"{word}=", "schema": {"enum": [1, 2]}, "end": ";"} for word in ("Two", "It is")]
    shape = {"type": "structural_tag", "triggers": ["Two", "It is"], "structures": structures}
    [choice] = server.client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": "@think"}],
        response_format=shape,
        seed=0,
        max_tokens=40,
    ).choices
    assert choice.message.reasoning == "Two and two."
    assert re.match(r"It is=\s*[12]\s*;", choice.message.content)


def test_choices_stops_and_logprobs_under_a_constraint(server):
    """The text repeats, so tokens are drafted."""
    request = {"prompt": "Hi", "guided_regex": "(abc[de] ){20}![xy]", "n": 3, "logprobs": 1, "seed": 0}
    request |= {"max_tokens": 200, "stop": " !", "return_token_ids": True}
    choices, events = server.call(COMPLETE, request)[1]["choices"], server.stream(COMPLETE, request)
    assert len({choice["text"] for choice in choices}) == 3
    for choice in choices:
        assert re.fullmatch("(abc[de] ){20}", choice["text"] + " ") and choice["stop_reason"] == " !"
        assert len(choice["logprobs"]["token_logprobs"]) == len(choice["token_ids"])
        assert max(choice["logprobs"]["token_logprobs"]) < -5  # the model's own, not the mask's
        parts = [part for event in events for part in event["choices"] if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]


def test_a_bad_schema_is_a_400_that_harms_no_other_request(server):
    def ask(schema):
        shape = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return server.client.chat.completions.create(**CHAT, response_format=shape)

    with ThreadPoolExecutor() as pool:
        good, bad = (pool.submit(ask, schema) for schema in (WEATHER["parameters"], {"uniqueItems": True}))
    jsonschema.validate(json.loads(good.result().choices[0].message.content), WEATHER["parameters"])
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
        bad.result()
    assert caught.value.param == "response_format"


def test_masks_that_leave_no_token_midway_are_a_400(server):
    letter = server.call("/tokenize", {"prompt": "a"})[1]["tokens"][-1]
    body = {"prompt": "Hi", "allowed_token_ids": [letter], "guided_regex": "a?a?[0-9]"}
    status, reply = server.call(COMPLETE, body)
    assert (status, "No token can come next" in reply["error"]["message"]) == (400, True)
