"""What coding agents send to the Responses and Messages APIs, and what they look for in the answers."""

import json

import anthropic
import pytest
from anthropic.types import ModelInfo
from dialects import WEATHER
from openai.types import Model
from openai.types.responses import Response

from yoke.server.body import read_options
from yoke.server.messages.request import CountOptions
from yoke.server.messages.request import translate as from_anthropic
from yoke.server.responses.request import ResponseOptions
from yoke.server.responses.request import translate as from_responses

PLAIN = [{"role": "user", "content": "@plain"}]


@pytest.fixture(scope="module")
def client(server):
    return anthropic.Anthropic(base_url=server.url, api_key=server.api_key, max_retries=0)


def text(words):
    return {"type": "text", "text": words}


def turns(translate, kind, **body):
    """Each message of the translated chat: its role, its texts and the functions that it calls."""
    return [
        (
            each["role"],
            [part["text"] for part in each["content"]],
            *(call["function"]["name"] for call in each["tool_calls"]),
        )
        for each in translate(body, read_options(body, kind))["messages"]
    ]


def test_claude_codes_prompt_has_one_system_message_and_a_prefix_that_never_changes():
    use = {"type": "tool_use", "id": "1", "name": "Read", "input": {}}
    found = [
        {"type": "tool_reference", "tool_name": "Edit"},
        {"type": "search_result", "title": "T", "source": "S", "content": [text("found")]},
        {"type": "document", "title": "D", "source": {"type": "content", "content": [text("read")]}},
    ]
    messages = [
        {"role": "user", "content": "a"},
        {"role": "user", "content": "b"},
        {"role": "system", "content": "early"},
        {"role": "assistant", "content": "c"},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}]},
        {"role": "system", "content": [text("late")]},
    ]
    system = [text("x-anthropic-billing-header: cch=12345;"), text("Be brief.")]
    assert turns(from_anthropic, CountOptions, system=system, messages=messages) == [
        ("system", ["Be brief."]),
        ("user", ["a", "b", "early"]),
        ("assistant", ["c"], "Read"),
        ("tool", ["Edit", "T", "S", "found", "D", "read", "late"]),
    ]


def test_codexs_prompt_has_one_system_message_and_roles_that_alternate():
    roles = ["developer", "user", "user", "assistant", "developer", "user"]
    items = [{"role": role, "content": str(place)} for place, role in enumerate(roles)]
    items.append({"type": "function_call", "call_id": "1", "namespace": "mcp", "name": "f", "arguments": ""})
    assert turns(from_responses, ResponseOptions, instructions="Be brief.", input=items) == [
        ("system", ["Be brief.", "0"]),
        ("user", ["1", "2"]),
        ("assistant", ["3"]),
        ("user", ["4", "5"]),
        ("assistant", [], "mcp.f"),
    ]


def test_a_function_in_a_namespace_is_called_by_both_names_and_web_search_is_left_out(server):
    function = {"type": "function", "name": "weather", "parameters": {"properties": {"a": {"const": 1}}}}
    namespace = {"type": "namespace", "name": "sky", "description": "", "tools": [function]}
    body = {"input": "@think", "tools": [{"type": "web_search"}, namespace], "tool_choice": "required"}
    body |= {"parallel_tool_calls": False, "truncation": "auto", "seed": 0}
    response = Response.model_validate(server.call("/v1/responses", body)[1])
    call = response.output[-1]
    assert (call.namespace, call.name) == ("sky", "weather") and json.loads(call.arguments) in ({}, {"a": 1})
    assert [tool.type for tool in response.tools] == ["namespace"]
    body["tools"] = [{"type": "web_search"}, {"type": "function", **WEATHER}]
    assert server.call("/v1/responses", body | {"tool_choice": {"type": "web_search"}})[0] == 400


def test_no_tokens_at_all_only_fill_the_cache(client):
    fields = {"model": "m", "system": "warm " * 40, "messages": PLAIN, "cache_control": {"type": "ephemeral"}}
    with client.messages.stream(max_tokens=0, **fields) as stream:
        warming = stream.get_final_message()
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert client.messages.create(max_tokens=1, **fields).usage.cache_read_input_tokens >= 192


def test_a_full_context_is_told_in_anthropics_words(client):
    spare = 2048 - client.messages.count_tokens(model="m", system="x", messages=PLAIN).input_tokens
    message = client.messages.create(model="m", max_tokens=9, system="x" * spare, messages=PLAIN)
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 1)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(model="m", max_tokens=9, system="x" * (spare + 1), messages=PLAIN)


def test_models_fit_both_clients(server, client):
    [card] = server.call("/v1/models")[1]["data"]
    assert Model.model_validate(card).created == ModelInfo.model_validate(card).created_at.timestamp()
    assert [model.display_name for model in client.models.list()] == ["m"]
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.models.retrieve("other")
