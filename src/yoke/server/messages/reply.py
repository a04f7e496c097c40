"""A message, and the events that build it."""

from contextlib import suppress
from typing import Any

import msgspec

from yoke.frontend.choice import Delta
from yoke.frontend.frontend import Frontend
from yoke.frontend.generation import Generation
from yoke.server.blocks import Block, BlocksReply
from yoke.server.body import read_options
from yoke.server.conversation import renamed_fields, render_prompt
from yoke.server.errors import anthropic_error_body
from yoke.server.messages.request import FIELDS, CountOptions, MessageOptions, translate
from yoke.server.reply import Json, encode, named_event

# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(frontend: Frontend, body: Json) -> Json:
    prompt = render_prompt(frontend, translate(body, read_options(body, CountOptions)))
    return {"input_tokens": len(frontend.validator.tokenize(prompt, add_special_tokens=False))}


class MessageReply(BlocksReply):
    OPTIONS = MessageOptions
    KEEP_ALIVE = named_event({"type": "ping"})

    def __init__(self, frontend: Frontend, body: Json, model: str) -> None:
        options = read_options(body, MessageOptions)
        # 0 only fills the prefix cache. The engine draws one token for that, which is dropped.
        self._max_tokens = options.max_tokens
        chat = translate(body, options) | {"max_tokens": options.max_tokens or 1}
        with renamed_fields(FIELDS):
            super().__init__(frontend, chat, model)
        self._room = frontend.validator.max_model_len - self._prompt_tokens
        # This API takes cached tokens out of `input_tokens`, but only for a client that asks for caching.
        self._reports_cache = b'"cache_control":{' in encode(body)

    def beginning(self) -> bytes:
        return self._write([{"type": "message_start", "message": self._message()}])

    def failure(self, status: int, message: str) -> bytes:
        return self._write([anthropic_error_body(status, message)])

    def _advance(self, generation: Generation, delta: Delta) -> list[Json]:
        return super()._advance(generation, delta) if self._max_tokens else []

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _grown(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def _closed(self, block: Block) -> list[Json]:
        events: list[Json] = []
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": block.id}
            events.append({"type": "content_block_delta", "index": block.index, "delta": delta})
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def _finished(self, last: Delta) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop(last), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def _result(self, last: Delta) -> Json:
        return self._message() | self._stop(last)

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(_content, self._blocks)),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self, last: Delta) -> Json:
        if last.finish_reason != "stop" or not self._max_tokens:
            full = len(self._tokens) == self._room < self._max_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
            return {"stop_reason": reason, "stop_sequence": None}
        if self._reader.called:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        cached = self._cached_tokens if self._reports_cache else 0
        return {
            "input_tokens": self._prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": len(self._tokens),
        }


def _content(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":  # nothing checks a signature, but clients drop thinking that has none
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.texts else ""}
    arguments: dict[str, Any] = {}
    with suppress(ValueError, RecursionError):  # they were cut short, or the model wrote bad JSON
        arguments = msgspec.json.decode(block.text, type=dict[str, Any])
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
