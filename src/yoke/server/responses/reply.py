"""A response, and the events that build it."""

import time
from bisect import bisect_left
from itertools import accumulate, count

from yoke.frontend.choice import Delta
from yoke.frontend.frontend import Frontend
from yoke.server.blocks import Block, BlocksReply
from yoke.server.body import read_options
from yoke.server.conversation import renamed_fields
from yoke.server.reply import Json
from yoke.server.responses.request import FIELDS, ResponseOptions, full_name, refuse_state, translate

# For each kind of block: the prefix of its id, and the name of its text in events.
_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponseReply(BlocksReply):
    OPTIONS = ResponseOptions

    def __init__(self, frontend: Frontend, body: Json, model: str) -> None:
        refuse_state(body)
        options = read_options(body, ResponseOptions)
        with renamed_fields(FIELDS):
            super().__init__(frontend, translate(body, options), model)
        self._tokenizer = frontend.tokenizer
        self._sequence = count()
        self._namespaced = {
            full_name(tool["namespace"], tool["name"]): {"namespace": tool["namespace"], "name": tool["name"]}
            for tool in options.functions()
            if tool.get("namespace")
        }
        params = self.requests[0].params
        self._response: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": options.instructions,
            "max_output_tokens": options.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": options.offered,
            "tool_choice": options.tool_choice,
            "parallel_tool_calls": options.parallel_tool_calls,
            "reasoning": options.reasoning,
            "text": {"format": options.text.format or {"type": "text"}},
            "truncation": "disabled",
            "metadata": options.metadata,
            "previous_response_id": None,
            "store": False,
        }

    def beginning(self) -> bytes:
        names = ("response.created", "response.in_progress")
        return self._write([{"type": name, "response": self._response} for name in names])

    def failure(self, status: int, message: str) -> bytes:
        error = {"code": "invalid_prompt" if status == 400 else "server_error", "message": message}
        failed = self._response | {"status": "failed", "error": error}
        # OpenAI's clients raise only for an event that has the key `error`.
        return self._write(
            [{"type": "response.failed", "response": failed}, {"type": "error", **error, "error": error}]
        )

    def _write(self, events: list[Json]) -> bytes:
        return super()._write([event | {"sequence_number": next(self._sequence)} for event in events])

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        events = [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        if block.kind != "call":
            item["content"] = []
            events.append(_event("content_part.added", block, part=_part(block)))
        return events

    def _grown(self, block: Block, text: str) -> Json:
        return _event(f"{_TEXTS[block.kind]}.delta", block, delta=text)

    def _closed(self, block: Block) -> list[Json]:
        done, item = f"{_TEXTS[block.kind]}.done", self._item(block)
        if block.kind == "call":
            events = [_event(done, block, name=item["name"], arguments=block.text)]
        else:
            events = [
                _event(done, block, text=block.text),
                _event("content_part.done", block, part=_part(block)),
            ]
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def _finished(self, last: Delta) -> list[Json]:
        result = self._result(last)
        return [{"type": f"response.{result['status']}", "response": result}]

    def _result(self, last: Delta) -> Json:
        completed = last.finish_reason == "stop"
        return self._response | {
            "status": "completed" if completed else "incomplete",
            "incomplete_details": None if completed else {"reason": "max_output_tokens"},
            "output": list(map(self._item, self._blocks)),
            "usage": {
                "input_tokens": self._prompt_tokens,
                "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(self._tokens),
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": self._prompt_tokens + len(self._tokens),
            },
        }

    def _item(self, block: Block) -> Json:
        item = {"id": _item_id(block), "status": "incomplete" if block.cut else "completed"}
        if block.kind == "call":
            call = {"type": "function_call", "call_id": block.call_id, "arguments": block.text}
            return {**item, **call, **self._namespaced.get(block.name, {"name": block.name})}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}

    def _reasoning_tokens(self) -> int:
        """Those up to the end of the marker that closes the reasoning."""
        reasoning = self._conversation.reasoning
        if not reasoning or not self._reader.reasoned:
            return 0
        spellings = list(map(self._tokenizer.token_bytes, self._tokens))
        before, marker, _ = b"".join(spellings).partition(reasoning.end.encode())
        return bisect_left(list(accumulate(map(len, spellings), initial=0)), len(before) + len(marker))


def _event(name: str, block: Block, /, **fields: object) -> Json:
    event = {"type": f"response.{name}", "item_id": _item_id(block), "output_index": block.index, **fields}
    if block.kind != "call":
        event["content_index"] = 0
    if name.startswith("output_text"):
        event["logprobs"] = []
    return event


def _item_id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    part: Json = {"type": _TEXTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "content" else part
