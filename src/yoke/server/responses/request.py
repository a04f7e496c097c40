"""A request of the Responses API, as the fields of a chat completion."""

from itertools import takewhile
from typing import Any, Literal

import msgspec

from yoke.errors import RequestError
from yoke.frontend import checks, limits
from yoke.frontend.replies.tools import MAX_TOOLS, check_depth
from yoke.server.reply import Json

# What chat completions call the fields that an error may name.
FIELDS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}

_NEED_STATE = ("previous_response_id", "conversation", "prompt", "background", "context_management")


class _Text(msgspec.Struct):
    text: str


class _Item(msgspec.Struct):
    type: str = "message"
    role: str | None = None
    content: str | list[dict[str, Any]] | None = None
    call_id: str | None = None
    name: str = ""
    arguments: str = ""
    output: str | list[dict[str, Any]] = ""
    summary: list[_Text] = msgspec.field(default_factory=list)


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _TextOptions(msgspec.Struct):
    format: dict[str, Any] | None = None


class ResponseOptions(msgspec.Struct, kw_only=True):
    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    text: _TextOptions = msgspec.field(default_factory=_TextOptions)
    include: list[str] = msgspec.field(default_factory=list)
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    stream: bool = False


def refuse_state(body: Json) -> None:
    for name in _NEED_STATE:
        if body.get(name):
            raise _needs_state(name, name)


def translate(body: Json, options: ResponseOptions) -> Json:
    if "message.output_text.logprobs" in options.include:
        raise RequestError("Logprobs are not supported on this route, only in chat completions.", "include")
    # The reply repeats these.
    check_depth("tool_choice", options.tool_choice)
    check_depth("text", options.text.format)
    chat = {
        "messages": _messages(options),
        "tools": list(map(_tool, checks.items("tools", options.tools, MAX_TOOLS))),
        "tool_choice": _tool_choice(options.tool_choice),
        "max_tokens": options.max_output_tokens,
        "reasoning_effort": options.reasoning.effort,
        "response_format": options.text.format,
    }
    return body | {name: value for name, value in chat.items() if value is not None}


def _messages(options: ResponseOptions) -> list[Json]:
    given = options.input
    items = [_Item(role="user", content=given)] if isinstance(given, str) else given
    items = checks.items("input", items, limits.MAX_MESSAGES)
    # Many templates take only one system message.
    leading = list(takewhile(lambda item: item.role in ("system", "developer"), items))
    system = [
        part for each in (options.instructions, *(item.content for item in leading)) for part in _parts(each)
    ]
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for item in items[len(leading) :]:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "message" and item.role != "assistant":
            if item.role is None and item.content is None:  # the short form of a reference
                raise _needs_state("An item without a role and content", "input")
            messages.append({"role": item.role, "content": item.content})
        else:
            # The items of one reply are one message.
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            _add_to_reply(messages[-1], item)
    return messages


def _add_to_reply(message: Json, item: _Item) -> None:
    match item.type:
        case "message":
            message["content"] += _parts(item.content)
        case "function_call":
            function = {"name": item.name, "arguments": item.arguments}
            message["tool_calls"].append({"id": item.call_id, "function": function})
        case "reasoning":
            texts = [part.get("text") for part in _parts(item.content)] or [
                each.text for each in item.summary
            ]
            message["content"] += [{"type": "thinking", "thinking": text} for text in texts]
        case "item_reference":
            raise _needs_state(item.type, "input")
        case _:
            raise RequestError(f"Input items of type {item.type:.50} are not supported.", "input")


def _parts(content: str | list[Json] | None) -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _tool(tool: Json) -> Json:
    return (
        {"type": "function", "function": tool}
        if tool.get("type") == "function"
        else {"type": tool.get("type")}
    )


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    match choice.get("type"), choice.get("tools"):
        case "function", _:
            return _tool(choice)
        case "allowed_tools", list(tools) if all(isinstance(tool, dict) for tool in tools):
            return {"allowed_tools": choice | {"tools": list(map(_tool, tools))}}
    return choice


def _needs_state(what: str, param: str) -> RequestError:
    return RequestError(
        f"{what} is not supported, as this server keeps no state. Send the whole conversation as input.",
        param,
    )
