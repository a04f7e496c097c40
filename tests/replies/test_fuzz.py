"""Whatever is sent, on any route, gets a reply or a 4xx in the API's shape. The fixture checks the log."""

import json
from contextlib import closing

import pytest
from dialects import TOOLS, WEATHER
from fuzzing import cases, scratch, spoil

TEXT = {"type": "text", "text": "a"}
CALL = {"name": "clock", "arguments": "{}"}
NAMED = {"type": "function", "name": "clock"}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}}
MESSAGES = [
    {"role": "developer", "content": "a", "name": "n"},
    {"role": "assistant", "content": [TEXT], "reasoning": "a", "tool_calls": [{"id": "1", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "a"},
    {"role": "assistant", "content": "@calls"},
]
BLOCKS = [
    {"type": "search_result", "title": "a", "source": "a", "content": [TEXT]},
    {"type": "document", "title": "a", "source": {"type": "content", "content": [TEXT]}},
    {"type": "tool_reference", "tool_name": "a"},
]
ANTHROPIC = {
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, TEXT]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "clock", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": BLOCKS}]},
        {"role": "system", "content": "a"},
        {"role": "assistant", "content": [TEXT]},
    ],
    "tools": [{"name": "weather", "input_schema": WEATHER["parameters"], "strict": True}],
    "tool_choice": {"type": "tool", "name": "weather"},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "stop_sequences": ["b"],
    "max_tokens": 2,
}
BODIES = {
    "/v1/completions": {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 1, "n": 2, "guided_regex": "a+"},
    "/generate": {"prompt": "a", "n": 2, "structured_outputs": {"choice": ["a"]}},
    "/v1/chat/completions": {
        "messages": MESSAGES,
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": True},
        "documents": [TEXT],
        "echo": True,
        "logprobs": True,
        "top_logprobs": 1,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "summary": [TEXT], "content": [TEXT]},
            {"type": "function_call", "call_id": "1", "namespace": "n", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": [TEXT]},
        ],
        "tools": [NAMED, {"type": "namespace", "name": "n", "tools": [NAMED]}],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [NAMED | {"namespace": "n"}]},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
    },
    "/v1/messages": ANTHROPIC,
    "/v1/messages/count_tokens": ANTHROPIC,
    "/tokenize": {"messages": MESSAGES, "tools": TOOLS, "return_token_strs": True},
    "/detokenize": {"tokens": [1, 2]},
}
EXTRAS = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty"), 0.5),
    **dict.fromkeys(("top_k", "seed", "priority", "min_tokens", "prompt_logprobs", "best_of"), 1),
    **dict.fromkeys(("stream", "ignore_eos", "return_token_ids", "add_special_tokens"), True),
    **dict.fromkeys(("cache_salt", "request_id", "reasoning_effort", "model"), "m"),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), [64]),  # noqa: RUF024
    **dict.fromkeys(("continue_final_message", "add_generation_prompt", "skip_special_tokens"), False),
    "stop": ["a"],
    "bad_words": ["a"],
    "logit_bias": {"1": 1},
    "truncate_prompt_tokens": 5,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "mm_processor_kwargs": {"max_pixels": 1},
    "functions": [WEATHER],
}


@pytest.mark.parametrize("path", BODIES)
def test_damaged_bodies(server, path):
    statuses = set()
    for rng in cases(80):
        body = spoil(BODIES[path] | dict(rng.sample(list(EXTRAS.items()), 3)), rng)
        data = json.dumps(body | {"max_tokens": 2, "stream": rng.random() < 0.3}).encode()
        data = scratch(data, rng) if rng.random() < 0.1 else data
        with closing(server.open(path, data)) as connection:
            response = connection.getresponse()
            status, reply = response.status, response.read()
        assert status == 200 or (status in (400, 404) and json.loads(reply)["error"]["message"]), data
        statuses.add(status)
    assert {200, 400} <= statuses
