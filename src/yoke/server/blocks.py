"""What the Responses and Messages APIs share: one reply, as blocks that each open, grow and close."""

from abc import abstractmethod
from dataclasses import dataclass, field
from uuid import uuid4

from yoke.errors import RequestError
from yoke.frontend.choice import Delta
from yoke.frontend.frontend import Frontend
from yoke.frontend.generation import Generation
from yoke.frontend.replies.pieces import Kind
from yoke.frontend.unsupported import unsupported
from yoke.server.body import read_options
from yoke.server.conversation import Conversation, ConversationOptions
from yoke.server.reply import Json, Reply, encode, named_event


@dataclass
class Block:
    kind: Kind  # reasoning, content or call
    index: int
    name: str = ""  # of a call, whose text is its arguments
    call_id: str = ""
    id: str = field(default_factory=lambda: uuid4().hex)
    texts: list[str] = field(default_factory=list)
    cut: bool = False  # by the end of the reply

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlocksReply(Reply):
    def __init__(self, frontend: Frontend, chat: Json, model: str) -> None:
        """`chat` is the body, translated to the fields of a chat completion."""
        if chat.get("n", 1) != 1:
            raise RequestError("This route gives one reply, so n must be 1.", "n")
        for name in ("logprobs", "top_logprobs", "prompt_logprobs"):
            if chat.get(name):
                raise unsupported(name)
        options = read_options(chat, ConversationOptions)
        self._conversation = Conversation(frontend, options, chat | {"logprobs": None})
        super().__init__([self._conversation.request], options.stream)
        self._id = options.request_id or uuid4().hex
        self._model = model
        self._reader = self._conversation.reader()
        self._blocks: list[Block] = []
        self._tokens: list[int] = []
        self._prompt_tokens = len(self.requests[0].tokens)
        self._cached_tokens = 0

    def whole(self, generation: Generation, deltas: list[Delta]) -> bytes:
        [delta] = deltas
        self._advance(generation, delta)
        return encode(self._result(delta))

    def events(self, generation: Generation, deltas: list[Delta]) -> bytes:
        events = []
        for delta in deltas:
            events += self._advance(generation, delta)
            if delta.finish_reason:
                events += self._finished(delta)
        return self._write(events)

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _finished(self, last: Delta) -> list[Json]: ...

    @abstractmethod
    def _result(self, last: Delta) -> Json: ...

    def _write(self, events: list[Json]) -> bytes:
        return b"".join(map(named_event, events))

    def _advance(self, generation: Generation, delta: Delta) -> list[Json]:
        self._tokens += delta.tokens
        self._cached_tokens = generation.cached_tokens.get(0, 0)
        blocks, events = self._blocks, []
        for kind, text in self._reader.read(delta.text, delta.finish_reason, delta.stop_reason):
            if kind == "call":
                events += self._open(Block(kind, len(blocks), text, self._conversation.new_call_id()))
                continue
            if kind != "arguments" and not (blocks and blocks[-1].kind == kind):
                events += self._open(Block(kind, len(blocks)))
            blocks[-1].texts.append(text)
            events.append(self._grown(blocks[-1], text))
        if delta.finish_reason:
            if not blocks:  # clients take the first block without looking
                events += self._open(Block("content", 0))
            last = blocks[-1]
            last.cut = not self._reader.called if last.kind == "call" else delta.finish_reason != "stop"
            events += self._closed(last)
        return events

    def _open(self, block: Block) -> list[Json]:
        events = self._closed(self._blocks[-1]) if self._blocks else []
        self._blocks.append(block)
        return events + self._opened(block)
