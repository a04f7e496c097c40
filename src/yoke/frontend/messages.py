"""Chat messages, checked and made plain for templates."""

import re
from typing import Any

import msgspec

from yoke.errors import RequestError
from yoke.frontend import checks, limits
from yoke.frontend.replies.format import Message
from yoke.frontend.replies.tools import check_depth

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXTS = ("text", "input_text", "output_text", "refusal")
_IMAGES = ("image_url", "image_pil", "image", "input_image")


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str = ""
    # Where OpenAI's, vLLM's and transformers' spellings put an image.
    image_url: Any = None
    image_pil: Any = None
    image: Any = None
    url: Any = None


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


def read_messages(messages: object, template: str) -> tuple[list[Message], list[Any]]:
    """The messages, and their images in order: URLs or PIL images."""
    entries = checks.items("messages", messages, limits.MAX_MESSAGES)
    if not entries:
        raise RequestError("messages cannot be empty.", "messages")
    try:
        parsed = msgspec.convert(entries, list[_Message], from_attributes=True)
    except msgspec.ValidationError as error:
        raise RequestError(
            f"Invalid messages: {str(error).replace('`$', '`messages')}.", "messages"
        ) from None
    images: list[Any] = []
    return [_plain(message, template, images) for message in parsed], images


def _plain(message: _Message, template: str, images: list[Any]) -> Message:
    """A role that the template knows, one string unless there are images, and parsed tool arguments."""
    role, content = _role(message.role, template), message.content
    if content is None and role != "assistant":
        raise RequestError(f"A {message.role} message needs content.", "messages")
    reasoning = message.reasoning or message.reasoning_content
    if isinstance(content, list):
        reasoning = reasoning or "".join(part.thinking for part in content)
    calls = [_ToolCall(message.function_call)] if message.function_call else message.tool_calls or []
    optional = {
        "name": message.name,
        "tool_calls": list(map(_call, calls)),
        "tool_call_id": message.tool_call_id,
        "reasoning": reasoning,
        "reasoning_content": reasoning,
    }
    plain = {
        "role": role,
        "content": _content(content, images) if isinstance(content, list) else content or "",
    }
    return plain | {key: value for key, value in optional.items() if value}  # templates test for the keys


def _role(role: str, template: str) -> str:
    if role == "function":
        return "tool"
    if role == "developer":
        return role if _names_role(template, role) else "system"
    if role not in _ROLES and not _names_role(template, role):
        raise RequestError(f"A message's role must be one of {', '.join(_ROLES)}.", "messages")
    return role


def _names_role(template: str, role: str) -> bool:
    return bool(re.fullmatch(r"\w{1,32}", role)) and (f"'{role}'" in template or f'"{role}"' in template)


def _content(parts: list[_Part], images: list[Any]) -> str | list[dict[str, str]]:
    plain = [_part(part, images) for part in parts if part.type != "thinking"]
    return "\n".join(part["text"] for part in plain) if all("text" in part for part in plain) else plain


def _part(part: _Part, images: list[Any]) -> dict[str, str]:
    if part.type in _TEXTS:
        text = part.refusal if part.text is None else part.text
        if text is None:
            raise RequestError(f"A content part of type {part.type} needs the field text.", "messages")
        return {"type": "text", "text": text}
    if part.type not in _IMAGES:
        raise RequestError(
            f"Content of type {part.type:.50} is not supported, only text and images.", "messages"
        )
    url = part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url
    image = next((each for each in (url, part.image_pil, part.image, part.url) if each is not None), None)
    if image is None:
        raise RequestError(f"A content part of type {part.type} needs an image or its URL.", "messages")
    images.append(image)
    return {"type": "image"}


def _call(call: _ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=dict[str, Any] | None) or {}
        except (ValueError, RecursionError):
            # Models write such calls and clients send them back. A refusal would end that chat for good.
            arguments = {"arguments": arguments}
    check_depth("messages", arguments)
    plain = {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}
    return plain | {"id": call.id} if call.id else plain
