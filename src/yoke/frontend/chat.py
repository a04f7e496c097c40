"""Chat messages to a prompt. Templates run in transformers' Jinja sandbox."""

import inspect
import os
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from yoke.errors import RequestError, StartError
from yoke.frontend.messages import read_messages
from yoke.frontend.prompts import TextPrompt
from yoke.frontend.replies.dialect import Dialect
from yoke.frontend.replies.inline import describe_tools, spell_calls
from yoke.frontend.replies.tools import Tools, read_tools
from yoke.model_config import Vision

# Stands for the template's own image placeholders, which no message can then imitate.
_STAND_IN = uuid4().hex


class ChatTemplate:
    def __init__(
        self,
        pretrained: Any,
        setting: str | None,
        *,
        variables: Mapping[str, Any] | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        vision: Vision | None = None,
    ) -> None:
        """`setting` replaces the checkpoint's template with a file or with Jinja text."""
        self._pretrained = pretrained
        own = pretrained.chat_template if setting is None else _read_template(setting)
        # A checkpoint may have a second template, for requests with tools.
        self._sources: dict[str, str] = own if isinstance(own, dict) else {"default": own or ""}
        self._dialect = lru_cache(16)(partial(Dialect.of, tool_call_parser, reasoning_parser))
        self._variables = variables or {}
        # Template variables travel as keywords of the same call, so these would act as its options.
        self._reserved = {*inspect.signature(pretrained.apply_chat_template).parameters, "messages"}
        tokens = [vision.image_token, vision.video_token] if vision else []
        self._placeholders: list[str | None] = pretrained.convert_ids_to_tokens(tokens)
        self.dialect(Tools())  # refuses an unknown parser now
        if reserved := self._reserved.intersection(self._variables):
            raise StartError(f"--default-chat-template-kwargs cannot set {min(reserved)}.")
        if setting is not None:
            self._check_syntax()

    @property
    def available(self) -> bool:
        return bool(self._source(Tools()))

    def dialect(self, tools: Tools) -> Dialect:
        return self._dialect(self._source(tools))

    def call_markers(self, tools: Tools, template: str | None = None) -> tuple[str, ...]:
        """What a reply must keep for its calls to be read, even if it skips special tokens."""
        return self._dialect(template or self._source(tools)).calls.MARKERS if tools.functions else ()

    def render(
        self,
        messages: object,
        *,
        tools: object = None,
        documents: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        template: str | None = None,
    ) -> TextPrompt:
        """`tools` is a `Tools`, or a list in OpenAI's shape."""
        tools = tools if isinstance(tools, Tools) else read_tools(tools)
        source = template or self._source(tools)
        if not source:
            raise RequestError(
                "This model has no chat template. Give one with --chat-template, or send a plain prompt.",
                "messages",
            )
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        variables = {**self._variables, **(variables or {})}
        if reserved := self._reserved.intersection(variables):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")

        conversation, images = read_messages(messages, source)
        if images and not self._placeholders:
            raise RequestError("This model takes only text, but a message has an image.", "messages")
        dialect = self._dialect(source)
        inline = bool(tools.offered) and not dialect.shows_tools
        if inline or not dialect.shows_calls:
            conversation = spell_calls(conversation, dialect.calls)
        else:
            conversation = dialect.calls.adapt(conversation)
        if inline:
            conversation = describe_tools(conversation, tools.offered, dialect.calls)

        text = self._apply(
            conversation,
            source.removeprefix("\ufeff"),
            tools=None if inline else tools.offered or None,
            documents=documents or None,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **variables,
        )
        return {"prompt": text, "multi_modal_data": {"image": images}} if images else {"prompt": text}

    def _source(self, tools: Tools) -> str:
        default = self._sources.get("default", "")
        return self._sources.get("tool_use", default) if tools.offered else default

    def _apply(self, conversation: list[Any], source: str, /, **options: Any) -> str:
        image = next(iter(self._placeholders), None) or ""
        guarded = bool(image) and image in source
        try:
            text: str = self._pretrained.apply_chat_template(
                conversation,
                chat_template=source.replace(image, _STAND_IN) if guarded else source,
                tokenize=False,
                **options,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise RequestError(
                f"The chat template refused the messages: {error!s:.500}", "messages"
            ) from error
        if not guarded:
            return text
        # A placeholder that a user typed stays text: a space of no width keeps it from being the token.
        for placeholder in filter(None, self._placeholders):
            text = text.replace(placeholder, f"{placeholder[0]}\u200b{placeholder[1:]}")
        return text.replace(_STAND_IN, image)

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
