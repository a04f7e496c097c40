"""The one way from messages to a request. It takes the fields of chat completions; other APIs translate."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec

from yoke.errors import RequestError
from yoke.frontend.frontend import Frontend
from yoke.frontend.messages import read_messages
from yoke.frontend.prompts import TextPrompt
from yoke.frontend.replies.grammar import constrain
from yoke.frontend.replies.reader import Reader
from yoke.frontend.replies.tools import Tools, check_depth, read_tools
from yoke.server.body import CommonOptions, read_options, read_params
from yoke.server.reply import Json


class ConversationOptions(CommonOptions, kw_only=True):
    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    functions: list[Any] | None = None  # with `function_call`, the older spelling of tools
    function_call: str | dict[str, Any] = "auto"
    documents: list[dict[str, Any]] | None = None
    add_special_tokens: bool = False  # the template writes them
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True

    def read_tools(self) -> Tools:
        if not self.functions:
            return read_tools(self.tools, self.tool_choice, self.parallel_tool_calls)
        if self.tools:
            raise RequestError("Give tools or functions, not both.", "functions")
        choice = self.function_call
        with renamed_fields({"tools": "functions", "tool_choice": "function_call"}):
            return read_tools(
                [{"function": function} for function in self.functions],
                choice if isinstance(choice, str) else {"type": "function", "function": choice},
                parallel=False,
            )

    def last_reply(self) -> str:
        """The text of the last message, if the reply is from the same speaker. The messages are valid."""
        last = self.messages[-1]
        if self.add_generation_prompt and last["role"] != "assistant":
            return ""
        [message], _ = read_messages([last | {"role": "assistant"}], template="")
        return message["content"] if isinstance(message["content"], str) else ""


class Conversation:
    """A valid request, and how to read its replies."""

    def __init__(self, frontend: Frontend, options: ConversationOptions, sampling: Json) -> None:
        params = read_params(sampling, {"max_tokens": None} | frontend.defaults.sampling)
        self._tools = tools = options.read_tools()
        prompt = _render(frontend, options, tools)
        dialect = frontend.chat.dialect(tools)
        self._calls = dialect.calls
        begun = options.last_reply() if options.continue_final_message else ""
        reasoning = dialect.reasoning and dialect.reasoning.after(prompt["prompt"], begun)
        self.reasoning = reasoning and replace(reasoning, shown=options.include_reasoning)
        self.has_markup = bool(reasoning or tools.functions)

        asked = params.structured_outputs
        markers = [*(self._calls.MARKERS if tools.functions else ())]
        markers += [reasoning.start, reasoning.end] if reasoning else []
        try:
            params.structured_outputs = constrain(self._calls, tools, asked, frontend.tokenizer)
            [self.request] = frontend.validator.requests(
                [prompt],
                params,
                priority=options.priority,
                cache_salt=options.cache_salt,
                add_special_tokens=options.add_special_tokens,
                reasoning_start=reasoning.start if reasoning and not reasoning.opened else None,
                reasoning_end=reasoning.end if reasoning else None,
                markers=markers,
            )
        except RequestError as error:
            if (
                error.param in (None, "structured_outputs")
                and tools.functions
                and (tools.required or not asked)
            ):
                raise RequestError(f"The tools' parameters cannot be enforced. {error}", "tools") from None
            raise

    def reader(self) -> Reader:
        return Reader(self.reasoning, self._calls, self._tools)

    def new_call_id(self) -> str:
        return self._calls.new_id()


def render_prompt(frontend: Frontend, body: Json) -> TextPrompt:
    """The prompt that a chat completion with this body would have."""
    options = read_options(body, ConversationOptions)
    return _render(frontend, options, options.read_tools())


@contextmanager
def renamed_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Errors in a translated request name the fields that the client sent."""
    try:
        yield
    except RequestError as error:
        if not error.param or error.param not in names:
            raise
        name = names[error.param]
        raise RequestError(str(error).replace(error.param, name, 1), name) from None


def _render(frontend: Frontend, options: ConversationOptions, tools: Tools) -> TextPrompt:
    check_depth("documents", options.documents)
    check_depth("chat_template_kwargs", options.chat_template_kwargs)
    effort = options.reasoning_effort
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    prompt = frontend.chat.render(
        options.messages,
        tools=tools,
        documents=options.documents,
        add_generation_prompt=options.add_generation_prompt,
        continue_final_message=options.continue_final_message,
        variables=variables | options.chat_template_kwargs,
    )
    if options.mm_processor_kwargs:
        prompt["mm_processor_kwargs"] = options.mm_processor_kwargs
    return prompt
