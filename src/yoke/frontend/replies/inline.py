"""Tools for a chat template that has no place for them: they are written into the messages' text."""

import json
from typing import Any

from yoke.frontend.replies.format import Format, Message


def describe_tools(messages: list[Message], tools: list[dict[str, Any]], calls: Format) -> list[Message]:
    """In the first message, since a template may refuse a system message, or have one of its own."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = calls.spell("function_name", {"parameter_name": "value"})
    text = f"These functions are available:\n{listing}\n\nWhen one is needed, call it like this:\n{example}"
    first = messages[0]
    parts = (first["content"], text) if first["role"] == "system" else (text, first["content"])
    return [first | {"content": _joined(list(parts))}, *messages[1:]]


def spell_calls(messages: list[Message], calls: Format) -> list[Message]:
    """Past calls become the assistant's text. Results become the user's, in one turn, so roles alternate."""
    turns: list[tuple[Message, list[Any]]] = []
    after_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        contents = ["Result of the call:", content] if role == "tool" else [content]
        contents += [calls.spell(**call["function"]) for call in message.pop("tool_calls", ())]
        if after_result and role in ("tool", "user"):
            turns[-1][1].extend(contents)
        else:
            turns.append(({"role": "user"} if role == "tool" else message, contents))
        after_result = role == "tool"
    return [message | {"content": _joined(contents)} for message, contents in turns]


def _joined(contents: list[Any]) -> str | list[Any]:
    """Each is text, or a list of parts if it has images."""
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(filter(None, contents))
    lists = (
        [{"type": "text", "text": f"{each}\n\n"}] if isinstance(each, str) else each for each in contents
    )
    return [part for parts in lists for part in parts]
