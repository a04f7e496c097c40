"""A request of the Responses API, as the fields of a chat completion."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from yoke.errors import RequestError
from yoke.frontend import checks, limits
from yoke.frontend.replies.tools import MAX_TOOLS, check_depth
from yoke.server.reply import Json
from yoke.server.turns import in_turns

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
    name: str | None = None
    namespace: str | None = None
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
    truncation: Literal["auto", "disabled"] = "disabled"  # either way, a prompt that is too long is refused
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    stream: bool = False

    @property
    def offered(self) -> list[Json]:
        """Codex offers OpenAI's web search unasked. A model is free not to use it, so it can be left out."""
        tools = checks.items("tools", self.tools, MAX_TOOLS)
        return [tool for tool in tools if tool.get("type") != "web_search"]

    def functions(self) -> Iterator[Json]:
        """The offered tools, with those of a namespace taken out of it and marked with its name."""
        for tool in self.offered:
            match tool:
                case {"type": "namespace", "name": str(name), "tools": list(members)}:
                    for member in checks.items("tools", members, MAX_TOOLS):
                        if not isinstance(member, dict):
                            raise checks.invalid("tools", "a list of objects", members)
                        yield member | {"namespace": name}
                case _:
                    yield tool


def refuse_state(body: Json) -> None:
    for name in _NEED_STATE:
        if body.get(name):
            raise _needs_state(name, name)


def translate(body: Json, options: ResponseOptions) -> Json:
    if "message.output_text.logprobs" in options.include:
        raise RequestError("Logprobs are not supported on this route, only in chat completions.", "include")
    # The reply repeats these.
    check_depth("tools", options.offered)
    check_depth("tool_choice", options.tool_choice)
    check_depth("text", options.text.format)
    given = options.input
    items = [_Item(role="user", content=given)] if isinstance(given, str) else given
    system = [_Item(role="system", content=options.instructions)] if options.instructions else []
    chat = {
        "messages": in_turns(map(_message, system + checks.items("input", items, limits.MAX_MESSAGES))),
        "tools": list(map(_tool, options.functions())),
        "tool_choice": _tool_choice(options.tool_choice),
        "max_tokens": options.max_output_tokens,
        "reasoning_effort": options.reasoning.effort,
        "response_format": options.text.format,
    }
    return body | {name: value for name, value in chat.items() if value is not None}


def full_name(namespace: object, name: object) -> object:
    """What the model calls a function. A name of the wrong type stays as it is, to be refused."""
    named = namespace and isinstance(namespace, str) and isinstance(name, str)
    return f"{namespace:.256}.{name}" if named else name


def _message(item: _Item) -> Json:
    match item.type:
        case "message" if item.role is not None and item.content is not None:
            return {"role": item.role, "content": _parts(item.content)}
        case "message":  # which is also the short form of a reference
            raise _needs_state("An item without a role and content", "input")
        case "function_call":
            function = {"name": full_name(item.namespace, item.name), "arguments": item.arguments}
            calls = [{"id": item.call_id, "function": function}]
            return {"role": "assistant", "content": [], "tool_calls": calls}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)}
        case "reasoning":
            texts = [part.get("text") for part in _parts(item.content)]
            texts = texts or [each.text for each in item.summary]
            return {"role": "assistant", "content": [{"type": "thinking", "thinking": t} for t in texts]}
        case "item_reference":
            raise _needs_state(item.type, "input")
    raise RequestError(f"Input items of type {item.type:.50} are not supported.", "input")


def _parts(content: str | list[Json] | None) -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return {"type": tool.get("type")}
    name = full_name(tool.get("namespace"), tool.get("name"))
    return {"type": "function", "function": tool | {"name": name}}


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    match choice:
        case {"type": "function"}:
            return _tool(choice)
        case {"type": "allowed_tools", "tools": list(tools)} if all(isinstance(t, dict) for t in tools):
            return {"allowed_tools": {**choice, "tools": list(map(_tool, tools))}}
    return choice


def _needs_state(what: str, param: str) -> RequestError:
    return RequestError(
        f"{what} is not supported, as this server keeps no state. Send the whole conversation as input.",
        param,
    )
