"""POST /generate, the route of vLLM's first API server."""

import msgspec

from yoke.errors import RequestError
from yoke.frontend import limits
from yoke.frontend.choice import Delta
from yoke.frontend.frontend import Frontend
from yoke.frontend.generation import Generation
from yoke.server.body import read_options, read_params
from yoke.server.errors import error_body
from yoke.server.reply import Json, Reply, encode


class GenerateOptions(msgspec.Struct, kw_only=True):
    prompt: str
    stream: bool = False
    priority: int = 0
    cache_salt: str = ""


class GenerateReply(Reply):
    """`{"text": [...]}`, with the prompt before each choice. A stream repeats it, a line at a time."""

    OPTIONS = GenerateOptions
    STREAM_TYPE = b"application/x-ndjson"
    KEEP_ALIVE = b" "  # JSON allows it before the next line's object
    DELIMITER = b"\n"

    def __init__(self, frontend: Frontend, body: Json, model: str) -> None:
        options, params = read_options(body, GenerateOptions), read_params(body, defaults={})
        if (size := len(options.prompt) * params.n) > limits.MAX_BODY_BYTES:
            raise RequestError(
                f"The reply would repeat {size} characters of the prompt, counting each choice; "
                f"the limit is {limits.MAX_BODY_BYTES}.",
                "prompt",
            )
        requests = frontend.validator.requests(
            [options.prompt], params, priority=options.priority, cache_salt=options.cache_salt
        )
        super().__init__(requests, options.stream)
        self._texts = [options.prompt] * params.n

    def whole(self, generation: Generation, deltas: list[Delta]) -> bytes:
        for delta in deltas:
            self._texts[delta.index] += delta.text
        return encode({"text": self._texts})

    def events(self, generation: Generation, deltas: list[Delta]) -> bytes:
        return self.whole(generation, deltas) + self.DELIMITER if deltas else b""

    def failure(self, status: int, message: str) -> bytes:
        return encode(error_body(status, message)) + self.DELIMITER


class NulGenerateReply(GenerateReply):
    """No one form serves both kinds of client: each parses all that lies between its own delimiters."""

    STREAM_TYPE = b"application/octet-stream"
    DELIMITER = b"\0"
