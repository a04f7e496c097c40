"""POST /v1/chat/completions."""

from typing import Any

import msgspec

from yoke.errors import RequestError
from yoke.frontend import checks
from yoke.frontend.choice import Delta
from yoke.frontend.frontend import Frontend
from yoke.frontend.generation import Generation
from yoke.frontend.outputs import LOWEST_LOGPROB, prompt_logprobs
from yoke.frontend.unsupported import unsupported
from yoke.sampling import Score
from yoke.server.body import CommonOptions, read_options, read_params
from yoke.server.choices import ChoicesReply
from yoke.server.reply import Json


class ChatOptions(CommonOptions, kw_only=True):
    messages: list[Any]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False
    add_special_tokens: bool = False  # the template writes them
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    reasoning_effort: str | None = None


class ChatReply(ChoicesReply):
    OPTIONS = ChatOptions
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, frontend: Frontend, body: Json, model: str) -> None:
        options = read_options(body, ChatOptions)
        if options.echo:
            raise unsupported("echo")
        sampling = body | _renamed_params(options, frontend.config.max_logprobs)
        params = read_params(sampling, {"max_tokens": None} | frontend.defaults.sampling)
        effort = {"reasoning_effort": options.reasoning_effort} if options.reasoning_effort else {}
        prompt = frontend.chat.render(
            options.messages,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            variables=effort | options.chat_template_kwargs,
        )
        requests = frontend.validator.requests(
            [prompt],
            params,
            priority=options.priority,
            cache_salt=options.cache_salt,
            add_special_tokens=options.add_special_tokens,
        )
        super().__init__(requests, options, model, frontend.tokenizer)
        if params.prompt_logprobs is not None:
            self._limit_echo(copies=1)

    def _choice(self, generation: Generation, delta: Delta) -> Json:
        message = {"content": delta.text} if self.stream else {"role": "assistant", "content": delta.text}
        choice: Json = {
            "index": delta.index,
            "delta" if self.stream else "message": message,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._params.logprobs is not None:
            choice["logprobs"] = {"content": list(map(self._position, delta.tokens, delta.scores))}
        if self._options.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _greeting(self, index: int) -> Json:
        # The role travels alone: OpenAI's client counts logprobs twice if a first chunk has any.
        delta = {"role": "assistant", "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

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


def _renamed_params(options: ChatOptions, max_logprobs: int) -> Json:
    """The sampling parameters that chat spells differently, checked under chat's names."""
    checks.integer("top_logprobs", options.top_logprobs, 0, max_logprobs)
    if options.top_logprobs and not options.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    renamed: Json = {"logprobs": options.top_logprobs if options.logprobs else None}
    if options.max_completion_tokens is not None:
        renamed["max_tokens"] = checks.integer("max_completion_tokens", options.max_completion_tokens, 1)
    return renamed
