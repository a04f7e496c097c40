"""/v1/messages, as Anthropic's client sees it."""

import json

import anthropic
import pytest
from anthropic.types import Message
from dialects import TOOLS, WEATHER
from scripted import LIMA, OSLO

OFFERED = [
    {"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]},
    {"name": "clock", "input_schema": {"type": "object", "properties": {}}},
]


@pytest.fixture(scope="module")
def client(server):
    return anthropic.Anthropic(base_url=server.url, api_key=server.api_key, max_retries=0)


def both_ways(client, messages, **fields):
    """The whole message, which the client must also rebuild from a stream."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    fields = {"model": "m", "max_tokens": 200, "messages": messages, "extra_body": {"seed": 0}} | fields
    whole = Message.model_validate(client.messages.create(**fields).to_dict())
    with client.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    assert summary(streamed) == summary(whole) and streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def summary(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return (
        [getattr(block, fields[block.type]) for block in message.content],
        message.stop_reason,
        message.stop_sequence,
    )


def test_each_way_to_end(client):
    assert summary(both_ways(client, "@plain")) == (["Hello there. Goodbye ☺"], "end_turn", None)
    assert summary(both_ways(client, "@plain", max_tokens=1)) == (["Hello"], "max_tokens", None)
    assert summary(both_ways(client, "@plain", stop_sequences=[". G"])) == (
        ["Hello there"],
        "stop_sequence",
        ". G",
    )
    assert summary(both_ways(client, "@plain", stop_sequences=["H"])) == ([""], "stop_sequence", "H")


def test_thinking_is_shown_or_turned_off(client):
    message = both_ways(client, "@think", thinking={"type": "enabled", "budget_tokens": 100})
    assert summary(message)[0] == ["Two and two.", "It is four."] and message.content[0].signature
    assert [block.type for block in both_ways(client, "@think", thinking={"type": "disabled"}).content] == [
        "text"
    ]


def test_a_last_message_of_the_assistant_is_continued(client):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert summary(both_ways(client, messages))[0] == [" there. Goodbye ☺"]


def test_a_round_of_calls_has_the_prompt_of_the_same_chat(server, client):
    message = both_ways(client, "@calls", tools=OFFERED)
    assert summary(message) == (["I should look.", "Looking.", OSLO, LIMA], "tool_use", None)

    uses = message.content[2:]
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Sun"}]}
        for use in uses
    ]
    messages = [
        {"role": "user", "content": "@calls"},
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [*results, {"type": "text", "text": "@plain"}]},
    ]
    fields = {"system": [{"type": "text", "text": "Be brief."}], "tools": OFFERED}
    answer = both_ways(client, messages, **fields)
    counted = client.messages.count_tokens(model="m", messages=messages, **fields)

    calls = [{"function": {"name": use.name, "arguments": json.dumps(use.input)}} for use in uses]
    same = [
        {"role": "system", "content": "Be brief."},
        messages[0],
        {"role": "assistant", "reasoning": "I should look.", "content": "Looking.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": use.id, "content": "Sun"} for use in uses),
        {"role": "user", "content": "@plain"},
    ]
    chat = server.client.chat.completions.create(model="m", messages=same, tools=TOOLS)
    assert answer.usage.input_tokens == counted.input_tokens == chat.usage.prompt_tokens

    usage = both_ways(client, messages, cache_control={"type": "ephemeral"}, **fields).usage
    assert 0 < usage.cache_read_input_tokens == counted.input_tokens - usage.input_tokens


def test_tool_choice_and_structured_output(client):
    message = both_ways(client, "@think", tools=OFFERED, tool_choice={"type": "tool", "name": "clock"})
    assert summary(message) == (["Two and two.", {}], "tool_use", None)
    assert (
        both_ways(client, "@think", tools=OFFERED, tool_choice={"type": "any"}).content[1].type == "tool_use"
    )
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert summary(both_ways(client, "@calls", tools=OFFERED, tool_choice=single))[0][2:] == [OSLO]
    shape = {"format": {"type": "json_schema", "schema": {"const": {"a": 1}}}}
    assert json.loads(both_ways(client, "@think", output_config=shape).content[1].text) == {"a": 1}


def test_more_tokens_than_fit_can_be_counted(client):
    messages = [{"role": "user", "content": "x" * 5000}]
    assert client.messages.count_tokens(model="m", messages=messages).input_tokens > 5000
    with pytest.raises(anthropic.BadRequestError, match="maximum context length"):
        both_ways(client, messages)


def test_a_failure_in_a_stream_is_raised_by_the_client(client):
    impossible = {"guided_regex": "ab", "allowed_token_ids": [64]}  # only the letter a
    messages = [{"role": "user", "content": "@plain"}]
    stream = client.messages.create(
        model="m", max_tokens=9, messages=messages, stream=True, extra_body=impossible
    )
    with pytest.raises(anthropic.APIStatusError, match="invalid_request_error"):
        list(stream)


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}


@pytest.mark.parametrize(
    ("change", "status", "kind", "words"),
    [
        ({"max_tokens": -1}, 400, "invalid_request_error", "max_tokens"),
        ({"stop_sequences": [""]}, 400, "invalid_request_error", "stop_sequences"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, 400, "invalid_request_error", "document"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "invalid_request_error", "bash_2025"),
        ({"model": "other"}, 404, "not_found_error", "other"),
        ({"key": "wrong"}, 401, "authentication_error", "key"),
    ],
)
def test_errors_have_anthropics_shape(client, change, status, kind, words):
    fields = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    fields |= change
    with pytest.raises(anthropic.APIStatusError, match=words) as caught:
        client.with_options(api_key=fields.pop("key", None)).messages.create(**fields)
    error = caught.value
    assert (error.status_code, error.body["type"], error.body["error"]["type"]) == (status, "error", kind)


def test_no_depth_of_a_body_gives_a_500(server):
    start = b'{"max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}], "unknown": '
    bodies = (start + b"[" * depth + b"]" * depth + b"}" for depth in range(930, 1000))
    assert {server.call("/v1/messages", body)[0] for body in bodies} <= {200, 400}
