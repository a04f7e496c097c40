"""What a reply is taken apart into."""

from typing import Literal, NamedTuple

Kind = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call, the function's name; its arguments follow, as JSON


class Pieces:
    """Collects what the parsers find. The spaces that a model puts before its markers are dropped."""

    def __init__(self, parallel_calls: bool) -> None:
        self.calls = 0
        self.in_call = False
        self._parallel_calls = parallel_calls
        self._has_arguments = False
        self._spaces: list[str] = []  # held until it is known what follows them
        self._runs: list[tuple[Kind, list[str]]] = []

    def reasoning(self, text: str) -> None:
        self._add_trimmed("reasoning", text)

    def content(self, text: str) -> None:
        self._add_trimmed("content", text)

    def drop_spaces(self) -> None:
        self._spaces.clear()

    def call(self, name: str) -> None:
        self.drop_spaces()
        self.calls += 1
        self.in_call, self._has_arguments = True, False
        if self._parallel_calls or self.calls == 1:
            self._runs.append(("call", [name]))

    def arguments(self, text: str) -> None:
        if text and (self._parallel_calls or self.calls == 1):
            self._has_arguments = True
            self._add("arguments", text)

    def end_call(self) -> None:
        if not self._has_arguments:
            self.arguments("{}")
        self.in_call = False

    def end(self) -> None:
        """Plain content keeps its last spaces."""
        if self._spaces and not self.calls:
            self._add("content", "".join(self._spaces))

    def take(self) -> list[Piece]:
        runs, self._runs = self._runs, []
        return [Piece(kind, "".join(texts)) for kind, texts in runs]

    def _add_trimmed(self, kind: Kind, text: str) -> None:
        if solid := text.rstrip():
            self._add(kind, "".join(self._spaces) + solid)
            self._spaces.clear()
        if len(solid) < len(text):
            self._spaces.append(text[len(solid) :])

    def _add(self, kind: Kind, text: str) -> None:
        if self._runs and self._runs[-1][0] == kind:
            self._runs[-1][1].append(text)
        else:
            self._runs.append((kind, [text]))
