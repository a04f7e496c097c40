"""Tool calls and reasoning in chat completions, as OpenAI's client sees them."""

import json
import re

import jsonschema
import pytest
import scripted
from dialects import TOOLS, WEATHER
from scripted import LIMA, OSLO
from serving import serving


def both_ways(server, cue, **fields):
    """The whole reply's choices, which the client must also rebuild from a stream."""
    fields = {"model": "m", "messages": [{"role": "user", "content": cue}], "seed": 0} | fields
    whole = server.client.chat.completions.create(**fields).choices
    with server.client.chat.completions.stream(**fields) as stream:
        list(stream)
        assert list(map(summary, stream.current_completion_snapshot.choices)) == list(map(summary, whole))
    return whole


def summary(choice):
    message = choice.message
    reasoning = getattr(message, "reasoning", None)
    assert reasoning == getattr(message, "reasoning_content", None)
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return reasoning, message.content or None, calls, choice.finish_reason


def weather(*arguments):
    return [("weather", json.dumps(each)) for each in arguments]


def test_reasoning_content_and_two_calls_for_each_choice(server):
    choices = both_ways(server, "@calls", tools=TOOLS, n=2)
    assert (
        list(map(summary, choices)) == [("I should look.", "Looking.", weather(OSLO, LIMA), "tool_calls")] * 2
    )
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4


def test_streamed_calls_are_numbered_and_named_once(server):
    events = server.stream(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": "@calls"}], "tools": TOOLS}
    )
    calls = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", ())]
    assert [(call["index"], call["function"]["name"]) for call in calls if "id" in call] == [
        (0, "weather"),
        (1, "weather"),
    ]
    assert [event["choices"][0]["finish_reason"] for event in events] == [None] * (len(events) - 1) + [
        "tool_calls"
    ]


@pytest.mark.parametrize("max_tokens", range(4, 11))
def test_max_tokens_cuts_a_call(server, max_tokens):
    [choice] = both_ways(server, "@calls", tools=TOOLS, max_tokens=max_tokens)
    assert (choice.finish_reason, choice.message.content) == ("length", "Looking.")


def test_one_call_or_none(server):
    [choice] = both_ways(server, "@calls", tools=TOOLS, parallel_tool_calls=False)
    assert summary(choice)[2:] == (weather(OSLO), "tool_calls")
    [choice] = both_ways(server, "@calls", tools=TOOLS, tool_choice="none")
    assert summary(choice)[2:] == ([], "stop")
    [choice] = both_ways(server, "@plain", tools=TOOLS)
    assert summary(choice) == (None, "Hello there. Goodbye ☺", [], "stop")


def test_legacy_functions(server):
    past = [
        {"role": "assistant", "function_call": {"name": "weather", "arguments": "{}"}},
        {"role": "function", "name": "weather", "content": "@calls"},
    ]
    body = {"messages": past, "functions": [WEATHER]}
    [choice] = server.client.chat.completions.create(model="m", **body).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, json.loads(call.arguments)) == ("function_call", "weather", OSLO)
    deltas = [event["choices"][0]["delta"] for event in server.stream("/v1/chat/completions", body)]
    assert (
        "".join(each["function_call"]["arguments"] for each in deltas if "function_call" in each)
        == call.arguments
    )


def test_reasoning_is_split_hidden_or_cut(server):
    assert summary(*both_ways(server, "@think")) == ("Two and two.", "It is four.", [], "stop")
    hidden = both_ways(server, "@think", extra_body={"include_reasoning": False})
    assert summary(*hidden) == (None, "It is four.", [], "stop")
    assert summary(*both_ways(server, "@think", max_tokens=2)) == ("Two and", None, [], "length")
    assert summary(*both_ways(server, "<think>")) == (
        "Two and two.",
        "It is four.",
        [],
        "stop",
    )  # in the prompt
    assert summary(*both_ways(server, "@think", reasoning_effort="none")) == (
        None,
        "\n\nIt is four.",
        [],
        "stop",
    )


@pytest.mark.parametrize("cue", ["@think", "<think>"])
def test_constraints_begin_after_reasoning(server, cue):
    shape = {
        "type": "json_schema",
        "json_schema": {"name": "w", "schema": WEATHER["parameters"] | {"additionalProperties": False}},
    }
    reasoning, content, _, _ = summary(*both_ways(server, cue, response_format=shape))
    assert reasoning == "Two and two."
    jsonschema.validate(json.loads(content), WEATHER["parameters"])

    named = {"type": "function", "function": {"name": "weather"}}
    reasoning, content, [(name, arguments)], finish = summary(
        *both_ways(server, cue, tools=TOOLS, tool_choice=named)
    )
    assert (reasoning, content, name, finish) == ("Two and two.", None, "weather", "tool_calls")
    jsonschema.validate(json.loads(arguments), WEATHER["parameters"])


def test_markers_that_are_special_tokens(reciter):
    with serving(reciter, "--served-model-name", "m", "--chat-template", scripted.MISTRAL) as server:
        [choice] = both_ways(server, "@mistral", tools=TOOLS)
        assert summary(choice) == ("Hmm.", None, weather(OSLO), "tool_calls")
        assert re.fullmatch("[a-zA-Z0-9]{9}", choice.message.tool_calls[0].id)
        [choice] = both_ways(
            server, "@mistral", tools=TOOLS, tool_choice="required", parallel_tool_calls=False
        )
        assert summary(choice) == ("Hmm.", None, summary(choice)[2][:1], "tool_calls")


def test_a_template_that_writes_bos_gets_no_second(server):
    body = {"messages": [{"role": "user", "content": "@plain"}], "return_token_ids": True}
    tokens = server.call("/v1/chat/completions", body)[1]["prompt_token_ids"]
    [bos, _] = server.call("/tokenize", {"prompt": "a"})[1]["tokens"]
    assert tokens[0] == bos and tokens.count(bos) == 1


def test_echo_and_request_id(server):
    body = {
        "messages": [{"role": "assistant", "content": "Well: @plain"}],
        "echo": True,
        "request_id": "mine",
    }
    reply = server.call("/v1/chat/completions", body)[1]
    assert reply["id"] == "chatcmpl-mine"
    assert reply["choices"][0]["message"]["content"] == "Well: @plainHello there. Goodbye ☺"
