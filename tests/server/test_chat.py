import json

import jsonschema
from dialects import TOOLS, WEATHER

MESSAGES = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]


def chat(server, **fields):
    return server.client.chat.completions.create(model="smol", messages=MESSAGES, temperature=0, **fields)


def test_a_whole_reply_ends_at_eos(server, reference):
    reply = chat(server, extra_body={"return_token_ids": True})
    [choice] = reply.choices
    assert (reply.object, reply.id[:9], choice.message.role) == ("chat.completion", "chatcmpl-", "assistant")
    assert (
        reply.prompt_token_ids
        == reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    )
    assert (choice.finish_reason, choice.stop_reason, choice.token_ids[-1]) == (
        "stop",
        None,
        reference.eos_token_id,
    )
    assert "Paris" in choice.message.content and choice.message.content == reference.decode(
        choice.token_ids[:-1]
    )
    assert reply.usage.completion_tokens == len(choice.token_ids)


def test_the_clients_own_stream_helper_rebuilds_the_whole_reply(server):
    fields = {"n": 2, "max_completion_tokens": 5, "logprobs": True, "top_logprobs": 1}
    with server.client.chat.completions.stream(
        model="smol", messages=MESSAGES, temperature=0, stream_options={"include_usage": True}, **fields
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    whole = chat(server, **fields)
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices == []
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.logprobs.content == theirs.logprobs.content and ours.finish_reason == "length"


def test_logprobs_give_bytes_and_exactly_the_alternatives_asked_for(server):
    [choice] = chat(server, max_tokens=3, logprobs=True, top_logprobs=3, logit_bias={"1000": 100}).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True)
    assert entries[0].logprob < entries[0].top_logprobs[-1].logprob  # the bias does not show in them
    assert chat(server, max_tokens=1, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_options_that_ask_for_nothing_are_accepted(server):
    reply = chat(
        server, max_tokens=1, tools=[], tool_choice="none", response_format={"type": "text"}, store=False
    )
    assert reply.usage.completion_tokens == 1


def test_a_model_that_knows_no_tools_can_be_made_to_call_one(server):
    [choice] = chat(server, tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["parameters"])
