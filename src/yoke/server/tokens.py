"""POST /tokenize and /detokenize."""

from typing import Any

import msgspec

from yoke.errors import RequestError
from yoke.frontend import checks
from yoke.frontend.frontend import Frontend
from yoke.server.body import read_options
from yoke.server.conversation import render_prompt
from yoke.server.reply import Json


class TokenizeOptions(msgspec.Struct, kw_only=True):
    """Either a prompt, or messages with whatever else a chat completion gives to the template."""

    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None  # by default, only to a prompt
    return_token_strs: bool = False


class DetokenizeOptions(msgspec.Struct):
    tokens: list[int]


def tokenize(frontend: Frontend, body: Json) -> Json:
    options = read_options(body, TokenizeOptions)
    if (options.prompt is None) == (options.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    prompt = render_prompt(frontend, body) if options.prompt is None else options.prompt
    special = options.messages is None if options.add_special_tokens is None else options.add_special_tokens
    tokens = frontend.validator.tokenize(prompt, special)
    return {
        "count": len(tokens),
        "max_model_len": frontend.validator.max_model_len,
        "tokens": tokens,
        "token_strs": frontend.tokenizer.pieces(tokens) if options.return_token_strs else None,
    }


def detokenize(frontend: Frontend, body: Json) -> Json:
    tokens = read_options(body, DetokenizeOptions).tokens
    checks.token_ids("tokens", tokens, frontend.validator.vocab_size)
    return {"prompt": frontend.tokenizer.decode(tokens)}
