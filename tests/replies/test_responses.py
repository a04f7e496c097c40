"""/v1/responses, as OpenAI's client sees it."""

import json
from contextlib import closing
from typing import Literal

import openai
import pydantic
import pytest
from dialects import CLOCK, TOOLS, WEATHER
from openai.types.responses import Response, ResponseStreamEvent
from scripted import LIMA, OSLO

FLAT = [{"type": "function", **function} for function in (WEATHER, CLOCK)]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def both_ways(server, **fields):
    """The whole response. A stream's deltas must build the same, and all must fit the client's types."""
    whole = Response.model_validate(server.call("/v1/responses", fields)[1])
    with closing(server.open("/v1/responses", fields | {"stream": True})) as connection:
        frames = [frame.split("\n") for frame in connection.getresponse().read().decode().split("\n\n")[:-1]]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output and summary(done) == summary(whole.output)
    for item, (_, text) in zip(done, summary(done), strict=True):
        assert (
            "".join(each.delta for each in events if "delta" in each.type and each.item_id == item.id) == text
        )
    return whole


def summary(output):
    return [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in output
    ]


def test_text_reasoning_and_usage(server):
    response = both_ways(server, input="@think", instructions="Be brief.")
    assert summary(response.output) == [("reasoning", "Two and two."), ("message", "It is four.")]
    usage = response.usage
    assert (response.status, usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (
        "completed",
        7,
        4,
    )


def test_a_cut_call_is_incomplete(server):
    response = both_ways(server, input="@calls", tools=FLAT, max_output_tokens=7)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]


def test_a_round_of_calls_has_the_prompt_of_the_same_chat(server):
    both_ways(server, input="@calls", tools=FLAT)
    question = {"role": "user", "content": [{"type": "input_text", "text": "@calls"}]}
    with server.client.responses.stream(model="m", input=[question], tools=FLAT) as stream:
        output = stream.get_final_response().output
    assert [json.loads(call.arguments) for call in output[2:]] == [OSLO, LIMA]

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "@plain"} for call in output[2:]
    ]
    items = [
        {"role": "developer", "content": "Be kind."},
        question,
        *(each.to_dict() for each in output),
        *results,
    ]
    response = server.client.responses.create(model="m", instructions="Be brief.", input=items, tools=FLAT)
    assert response.output_text == "Hello there. Goodbye ☺"

    calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in output[2:]]
    messages = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": "@calls"},
        {"role": "assistant", "reasoning": "I should look.", "content": "Looking.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call.call_id, "content": "@plain"} for call in output[2:]),
    ]
    chat = server.client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    assert response.usage.input_tokens == chat.usage.prompt_tokens


def test_structured_output_and_forced_calls(server):
    class Sky(pydantic.BaseModel):
        sky: Literal["clear", "grey"]

    assert server.client.responses.parse(model="m", input="@think", text_format=Sky).output_parsed.sky
    clock = {"type": "function", "name": "clock"}
    for choice in (clock, {"type": "allowed_tools", "mode": "required", "tools": [clock]}):
        response = both_ways(server, input="@think", tools=FLAT, tool_choice=choice, seed=0)
        assert {item.name for item in response.output[1:]} == {"clock"}


def test_a_failure_in_a_stream_is_raised_by_the_client(server):
    impossible = {"guided_regex": "ab", "allowed_token_ids": [64]}  # only the letter a
    with pytest.raises(openai.APIError) as caught:
        list(server.client.responses.create(model="m", input="@plain", stream=True, extra_body=impossible))
    assert type(caught.value) is openai.APIError and caught.value.code == "invalid_prompt"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("previous_response_id", "resp_1", "no state"),
        ("conversation", "conv_1", "no state"),
        ("background", True, "no state"),
        ("input", [{"type": "item_reference", "id": "msg_1"}], "item_reference"),
        ("input", [{"type": "web_search_call"}], "web_search_call"),
        ("input", [{"role": "user", "content": [{"type": "input_file"}]}], "input_file"),
        ("input", [], "input cannot be empty"),
        ("tools", [{"type": "file_search"}], "file_search"),
        ("max_output_tokens", 0, "max_output_tokens must"),
        ("truncation", "middle", "truncation"),
        ("top_logprobs", 2, "top_logprobs"),
        ("text", {"format": {"type": "yaml"}}, "yaml"),
    ],
)
def test_refusals_name_the_field(server, name, value, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        server.client.responses.create(**{"model": "m", "input": "@plain", name: value})
    assert caught.value.param == name
