"""What is known of one way to write tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar
from uuid import uuid4

from yoke.frontend import lark
from yoke.frontend.replies.pieces import Pieces
from yoke.frontend.replies.scanner import Scanner, Wait
from yoke.frontend.replies.tools import Function, Tools

Message = dict[str, Any]
Fixed = Callable[[str], str]  # from fixed text to its Lark


class Format(ABC):
    OPENINGS: ClassVar[tuple[str, ...]]  # a grammar uses the first; if that is empty, no text precedes calls
    MARKERS: ClassVar[tuple[str, ...]]  # those that a tokenizer may hold as special tokens
    # What a grammar puts after the opening, between calls (None if a reply has only one), and after them.
    FRAME: ClassVar[tuple[str, str | None, str]]
    HABIT: ClassVar[str] = ""  # what some models write after the opening; to forbid it would derail them
    RULES: ClassVar[str] = ""  # Lark that `grammar` refers to

    @abstractmethod
    def fits(self, template: str) -> bool:
        """Whether a chat template's source writes calls in this way."""

    @abstractmethod
    def spell(self, name: str, arguments: dict[str, Any]) -> str: ...

    @abstractmethod
    def grammar(self, function: Function, fixed: Fixed) -> str:
        """A Lark expression for one valid call, without what `FRAME` puts around it."""

    @abstractmethod
    def read_calls(self, scan: Scanner, out: Pieces, tools: Tools) -> Wait[None]:
        """Starts at an opening. If it reports no call, what it has consumed is content."""

    def read(self, scan: Scanner, out: Pieces, tools: Tools) -> Wait[None]:
        while (yield from scan.before(self.OPENINGS, out.content)):
            yield from self._attempt(scan, out, tools)

    def new_id(self) -> str:
        return f"call_{uuid4().hex[:24]}"

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Past calls, as this format's templates accept them."""
        return messages

    def _attempt(self, scan: Scanner, out: Pieces, tools: Tools) -> Wait[bool]:
        calls = out.calls
        scan.record()
        yield from self.read_calls(scan, out, tools)
        text = scan.recorded()
        if out.calls == calls:
            out.content(text)
        return out.calls > calls


def json_of(schema: object, function: Function) -> str:
    """Only a strict tool is refused for a keyword that cannot be enforced."""
    return lark.json(schema, lenient=not function.strict)
