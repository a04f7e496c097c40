"""Reduces a reply, whole or streamed, to what must be the same every time: no ids, times or chunking."""

import json
from collections import defaultdict
from contextlib import suppress

from serving import strict_json
from soak.cases import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES

REFUSED = "refused"


class Lost(Exception):
    """The reply broke off, or is an error that the request did not earn."""


def essence(route, stream, status, data):
    if status == 400:
        return REFUSED
    if status != 200:
        raise Lost(f"{status}: {data[:300]}")
    lines = data.split(b"\n")
    if stream and route != GENERATE:
        lines = [line[6:] for line in lines if line.startswith(b"data: ")]
    if stream and route in (COMPLETIONS, CHAT) and lines.pop() != b"[DONE]":
        raise Lost("no [DONE]")
    events = [strict_json(line) for line in lines if line.strip()]
    if error := events[-1].get("error"):
        if error.get("code") == 400:
            return REFUSED
        raise Lost(str(error))
    return _READERS[route](events)


def _choices(events):
    parts = defaultdict(list)
    for event in events:
        parts["prompt"] += event.get("prompt_logprobs") or []
        for choice in event["choices"]:
            index, message = choice["index"], choice.get("message") or choice.get("delta") or {}
            parts[index, "text"] += choice.get("text") or message.get("content") or ""
            for call in message.get("tool_calls", []):
                parts[index, "calls"] += call["function"].get("name", "") + call["function"]["arguments"]
            for name, values in (choice["logprobs"] or {}).items():
                parts[index, name] += values
            if choice["finish_reason"]:
                parts[index, "finish"] += [choice["finish_reason"], choice["stop_reason"]]
    return dict(parts)


def _response(events):
    response = events[-1].get("response", events[-1])
    items = response["output"]
    text = "".join(item["arguments"] if "arguments" in item else item["content"][0]["text"] for item in items)
    streamed = "".join(event.get("delta", "") for event in events) if len(events) > 1 else text
    names = [item.get("name") for item in items]
    return text, streamed, names, response["status"], response["usage"]["output_tokens"]


def _message(events):
    message = events[0].get("message", events[0])
    blocks, arguments = message["content"], defaultdict(str)
    for event in events[1:]:
        delta = event.get("delta", {})
        if "content_block" in event:
            blocks.append(event["content_block"])
        elif "text" in delta:
            blocks[event["index"]]["text"] += delta["text"]
        elif "partial_json" in delta:
            arguments[event["index"]] += delta["partial_json"]
        elif "stop_reason" in delta:
            message |= delta | {"usage": event["usage"]}
    for index, text in arguments.items():
        with suppress(ValueError):  # a call that was cut short has no input
            blocks[index]["input"] = json.loads(text)
    content = [block | {"id": None} for block in blocks]
    return content, message["stop_reason"], message["stop_sequence"], message["usage"]["output_tokens"]


_READERS = {
    COMPLETIONS: _choices,
    CHAT: _choices,
    RESPONSES: _response,
    MESSAGES: _message,
    GENERATE: lambda events: events[-1]["text"],
}
