"""Chat messages to prompt text. Templates run in transformers' Jinja sandbox."""

import inspect
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from yoke.errors import RequestError, StartError
from yoke.frontend import checks, limits

_ROLES = ("system", "developer", "user", "assistant", "tool")


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str | None = None
    type: str = "function"


class _Message(msgspec.Struct, omit_defaults=True):
    role: str
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChatTemplate:
    def __init__(self, pretrained: Any, setting: str | None) -> None:
        """`setting` replaces the checkpoint's template with a file or with Jinja text."""
        self._pretrained = pretrained
        own = pretrained.chat_template
        self._source: str | None = own.get("default") if isinstance(own, dict) else own
        # Template variables travel as keywords of the same call, so these would act as its options.
        self._reserved = {*inspect.signature(pretrained.apply_chat_template).parameters, "messages"}
        if setting is not None:
            self._source = _read_template(setting)
            self._check_syntax()

    def render(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        template: str | None = None,
    ) -> str:
        source = template or self._source
        if not source:
            raise RequestError(
                "This model has no chat template. Give one with --chat-template, or send a plain prompt.",
                "messages",
            )
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        variables = variables or {}
        if reserved := self._reserved.intersection(variables):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        conversation = [_plain(message, source) for message in _parse(messages)]
        try:
            text: str = self._pretrained.apply_chat_template(
                conversation,
                chat_template=source.removeprefix("\ufeff"),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise RequestError(
                f"The chat template refused the messages: {error!s:.500}", "messages"
            ) from error
        return text

    def _check_syntax(self) -> None:
        from jinja2 import TemplateSyntaxError  # not at the top, where it would delay the workers' start

        try:
            self.render([{"role": "user", "content": ""}])
        except RequestError as error:
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise StartError(f"--chat-template, line {cause.lineno}: {cause.message}") from None


def _read_template(setting: str) -> str:
    if ("{{" in setting or "{%" in setting) and not os.path.isfile(setting):
        return setting
    try:
        source = Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartError(
            f"--chat-template is neither Jinja text nor a readable UTF-8 file: {error}"
        ) from None
    if not source.strip():
        raise StartError(f"--chat-template: {setting} is empty.")
    return source


def _parse(messages: object) -> list[_Message]:
    entries = checks.items("messages", messages, limits.MAX_MESSAGES)
    if not entries:
        raise RequestError("messages cannot be empty.", "messages")
    try:
        return msgspec.convert(entries, list[_Message], from_attributes=True)
    except msgspec.ValidationError as error:
        raise RequestError(
            f"Invalid messages: {str(error).replace('`$', '`messages')}.", "messages"
        ) from None


def _plain(message: _Message, template: str) -> dict[str, Any]:
    """A message as templates expect it: a role that they know, one string, and parsed tool arguments."""
    if message.role not in _ROLES and not _names_role(template, message.role):
        raise RequestError(f"A message's role must be one of {', '.join(_ROLES)}.", "messages")
    if message.role == "developer" and not _names_role(template, "developer"):
        message.role = "system"
    if message.content is None and message.role != "assistant":
        raise RequestError(f"A {message.role} message needs content.", "messages")
    if not isinstance(message.content, str):
        message.content = "\n".join(map(_part_text, message.content or ()))
    message.tool_calls = message.tool_calls or None  # templates test for the key, not for calls
    try:
        for call in message.tool_calls or ():
            if isinstance(call.function.arguments, str):
                call.function.arguments = msgspec.json.decode(call.function.arguments or "{}", type=dict)
        plain: dict[str, Any] = msgspec.to_builtins(message)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"A tool call's arguments must be a JSON object: {error}.", "messages") from None
    return plain


def _names_role(template: str, role: str) -> bool:
    return bool(re.fullmatch(r"\w{1,32}", role)) and (f"'{role}'" in template or f'"{role}"' in template)


def _part_text(part: _Part) -> str:
    if part.type != "text":
        raise RequestError(f"Content of type {part.type:.50} is not supported, only text.", "messages")
    if part.text is None:
        raise RequestError("A content part of type text needs the field text.", "messages")
    return part.text
