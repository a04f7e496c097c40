"""A request of the Messages API, as the fields of a chat completion."""

from typing import Any, Literal

import msgspec

from yoke.errors import RequestError
from yoke.frontend import checks, limits
from yoke.frontend.replies.tools import MAX_TOOLS
from yoke.frontend.unsupported import unsupported
from yoke.server.reply import Json
from yoke.server.turns import in_turns

# What chat completions call the fields that an error may name.
FIELDS = {"stop": "stop_sequences", "response_format": "output_config"}

_HOSTED = ("container", "mcp_servers")
# Claude Code opens its system prompt with this. It differs in each request, which defeats the prefix cache.
_BILLING = "x-anthropic-billing-header:"


class _Source(msgspec.Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: "str | list[_Block]" = ""


class _Block(msgspec.Struct, gc=False):  # a body may hold many, and full collections stop every stream
    type: str
    text: str | None = None
    thinking: str = ""
    source: _Source | str | None = None
    id: str | None = None
    name: str = ""
    input: dict[str, Any] = msgspec.field(default_factory=dict)
    tool_use_id: str | None = None
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(msgspec.Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(msgspec.Struct):
    type: str
    display: str | None = None


class _Output(msgspec.Struct):
    effort: str | None = None
    format: dict[str, Any] | None = None


class CountOptions(msgspec.Struct, kw_only=True):
    messages: list[_Message]
    system: str | list[_Block] = ""
    tools: list[_Tool] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _Output = msgspec.field(default_factory=_Output)
    output_format: dict[str, Any] | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)


class MessageOptions(CountOptions, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None
    stream: bool = False


def translate(body: Json, options: CountOptions) -> Json:
    for name in _HOSTED:
        if body.get(name):
            raise unsupported(name)
    if not checks.items("messages", options.messages, limits.MAX_MESSAGES):
        raise RequestError("messages cannot be empty.", "messages")
    system = [block for block in _blocks(options.system) if not (block.text or "").startswith(_BILLING)]
    given = [_Message("system", system), *options.messages] if system else options.messages
    messages = in_turns(each for message in given for each in _messages(message))
    last = messages[-1]
    prefilled = last["role"] == "assistant" and not last["tool_calls"]
    if prefilled and not any(part.get("text") for part in last["content"]):
        prefilled, messages = False, messages[:-1]

    choice, thinking = options.tool_choice, options.thinking
    choices = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
    variables = {"enable_thinking": thinking.type != "disabled"} if thinking else {}
    chat = {
        "messages": messages,
        "tools": list(map(_tool, checks.items("tools", options.tools, MAX_TOOLS))),
        "tool_choice": choices.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "add_generation_prompt": not prefilled,
        "continue_final_message": prefilled,
        "chat_template_kwargs": variables | options.chat_template_kwargs,
        "include_reasoning": not thinking or (thinking.type != "disabled" and thinking.display != "omitted"),
        "reasoning_effort": options.output_config.effort,
        "response_format": options.output_config.format or options.output_format,
        "stop": body.get("stop_sequences"),
    }
    return body | {name: value for name, value in chat.items() if value is not None}


def _messages(message: _Message) -> list[Json]:
    """Tool results are messages of their own, ahead of whatever else the user says."""
    results: list[Json] = []
    calls: list[Json] = []
    others: list[_Block] = []
    for block in _blocks(message.content):
        if block.type == "tool_result":
            parts = _parts("Error:" if block.is_error else None, block.content)
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": parts})
        elif block.type == "tool_use":
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        elif block.type != "redacted_thinking":
            others.append(block)
    if results and not others and not calls:
        return results
    return [*results, {"role": message.role, "content": _parts(others), "tool_calls": calls}]


def _blocks(content: str | list[_Block]) -> list[_Block]:
    if isinstance(content, list):
        return content
    return [_Block("text", content)] if content else []


def _parts(*contents: str | list[_Block] | None) -> list[Json]:
    return [part for content in contents for block in _blocks(content or "") for part in _parts_of(block)]


def _parts_of(block: _Block) -> list[Json]:
    match block.type, block.source:
        case "text" | "thinking", _:
            return [{"type": block.type, "text": block.text, "thinking": block.thinking}]
        case "image", _Source(type="base64", media_type=media_type, data=data):
            return [{"type": "image", "url": f"data:{media_type};base64,{data}"}]
        case "image", _Source(type="url", url=url):
            return [{"type": "image", "url": url}]
        case "document", _Source(type="text" | "content", data=data, content=content):
            return _parts(block.title, block.context, data, content)
        case "search_result", str(address):
            return _parts(block.title, address, block.content)
        case "tool_reference", _:
            return _parts(block.tool_name)
    source = f" with a source of type {block.source.type:.50}" if isinstance(block.source, _Source) else ""
    raise RequestError(f"Content of type {block.type:.50}{source} is not supported.", "messages")


def _tool(tool: _Tool) -> Json:
    if tool.type not in (None, "custom"):
        return {"type": tool.type}
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"function": function | {"strict": tool.strict}}
