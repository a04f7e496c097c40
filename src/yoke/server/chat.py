"""POST /v1/chat/completions."""

from yoke.errors import RequestError
from yoke.frontend import checks
from yoke.frontend.choice import Delta
from yoke.frontend.frontend import Frontend
from yoke.frontend.generation import Generation
from yoke.frontend.outputs import LOWEST_LOGPROB, prompt_logprobs
from yoke.frontend.replies.pieces import Piece
from yoke.sampling import Score
from yoke.server.body import read_options
from yoke.server.choices import ChoicesReply
from yoke.server.conversation import Conversation, ConversationOptions
from yoke.server.reply import Json


class ChatOptions(ConversationOptions, kw_only=True):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False


class ChatReply(ChoicesReply):
    OPTIONS = ChatOptions
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, frontend: Frontend, body: Json, model: str) -> None:
        options = read_options(body, ChatOptions)
        sampling = body | _renamed_params(options, frontend.config.max_logprobs)
        self._conversation = conversation = Conversation(frontend, options, sampling)
        super().__init__([conversation.request], options, model, frontend.tokenizer)
        self._echo = options.last_reply() if options.echo else ""
        if self._echo or self._params.prompt_logprobs is not None:
            self._limit_echo(copies=self._params.n if self._echo else 1)
        self._readers = [
            conversation.reader() for _ in range(self._params.n if conversation.has_markup else 0)
        ]
        self._calls = [0] * self._params.n  # how many each choice has begun
        self._legacy = bool(options.functions)

    def _choice(self, generation: Generation, delta: Delta) -> Json:
        pieces = self._pieces(delta)
        message: Json = {"role": "assistant", "content": _text(pieces, "content")}
        if reasoning := _text(pieces, "reasoning"):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        functions: list[Json] = []
        for kind, text in pieces:
            if kind == "call":
                functions.append({"name": text, "arguments": ""})
            elif kind == "arguments":
                functions[-1]["arguments"] += text
        if functions and self._legacy:
            message["function_call"] = functions[0]
        elif functions:
            message["tool_calls"] = list(map(self._new_call, functions))
        if functions or reasoning:
            message["content"] = message["content"] or None
        return self._framed(delta, "message", message)

    def _chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        # Each piece travels alone, as many clients read only one field of a chunk.
        *earlier, last = [self._change(delta.index, piece) for piece in self._pieces(delta)] or [{}]
        return [*(_bare_chunk(delta.index, each) for each in earlier), self._framed(delta, "delta", last)]

    def _pieces(self, delta: Delta) -> list[Piece]:
        if self._readers:
            pieces = self._readers[delta.index].read(delta.text, delta.finish_reason, delta.stop_reason)
        else:
            pieces = [Piece("content", delta.text)]
        return [Piece("content", self._echo), *pieces] if self._echo and delta.first else pieces

    def _change(self, index: int, piece: Piece) -> Json:
        kind, text = piece
        if kind == "content":
            return {"content": text}
        if kind == "reasoning":
            return {"reasoning": text, "reasoning_content": text}
        function = {"name": text, "arguments": ""} if kind == "call" else {"arguments": text}
        if self._legacy:
            return {"function_call": function}
        self._calls[index] += kind == "call"
        call = self._new_call(function) if kind == "call" else {"function": function}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _new_call(self, function: Json) -> Json:
        return {"id": self._conversation.new_call_id(), "type": "function", "function": function}

    def _framed(self, delta: Delta, key: str, message: Json) -> Json:
        finish_reason: str | None = delta.finish_reason
        if finish_reason == "stop" and self._readers and self._readers[delta.index].called:
            finish_reason = "function_call" if self._legacy else "tool_calls"
        choice: Json = {
            "index": delta.index,
            key: message,
            "logprobs": None,
            "finish_reason": finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._params.logprobs is not None:
            choice["logprobs"] = {"content": list(map(self._position, delta.tokens, delta.scores))}
        if self._options.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _greeting(self, index: int) -> Json:
        # The role travels alone: OpenAI's client counts logprobs twice if a first chunk has any.
        return _bare_chunk(index, {"role": "assistant", "content": ""})

    def _opening(self, generation: Generation) -> Json:
        opening: Json = {}
        if self._options.return_token_ids:
            opening["prompt_token_ids"] = self.requests[0].tokens
        if self._params.prompt_logprobs is not None:
            opening["prompt_logprobs"] = prompt_logprobs(generation, 0, self._tokenizer)
        return opening

    def _position(self, token: int, score: Score) -> Json:
        top = list(map(self._entry, score.top_tokens, score.top_logprobs))
        return self._entry(token, score.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._token_name(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _bare_chunk(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


def _text(pieces: list[Piece], kind: str) -> str:
    return "".join(piece.text for piece in pieces if piece.kind == kind)


def _renamed_params(options: ChatOptions, max_logprobs: int) -> Json:
    """The sampling parameters that chat spells differently, checked under chat's names."""
    checks.integer("top_logprobs", options.top_logprobs, 0, max_logprobs)
    if options.top_logprobs and not options.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    renamed: Json = {"logprobs": options.top_logprobs if options.logprobs else None}
    if options.max_completion_tokens is not None:
        renamed["max_tokens"] = checks.integer("max_completion_tokens", options.max_completion_tokens, 1)
    return renamed
