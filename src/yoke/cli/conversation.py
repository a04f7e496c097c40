"""A conversation in the terminal. Replies go to stdout; reasoning, prompts and errors do not."""

import io
import sys
from contextlib import closing, suppress
from typing import Any, TextIO

from yoke.cli.client import Client, ServerError, printable

Messages = list[dict[str, str]]


class Conversation:
    def __init__(self, client: Client, options: dict[str, Any], opening: Messages | None) -> None:
        """With no `opening`, each line is a prompt of its own, to be continued."""
        self._client = client
        self._options = {name: value for name, value in options.items() if value is not None}
        self._opening = opening
        self._turns: Messages = []
        for stream in (sys.stdin, sys.stdout):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")

    def run(self) -> None:
        """At a terminal, a failed or interrupted reply leaves the conversation open."""
        if not sys.stdin.isatty():
            for line in sys.stdin:
                self._take(line.removeprefix("\ufeff").rstrip("\r\n"))
            return
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and history)
        clear = "" if self._opening is None else " /clear starts again."
        _aside(f"{printable(self._options['model'])}. Ctrl-C ends a reply, and Ctrl-D leaves.{clear}")
        with suppress(EOFError):
            while True:
                line = input("> " if sys.stdout.isatty() else "")
                try:
                    self._take(line)
                except KeyboardInterrupt:
                    _aside("(interrupted)")
                except ServerError as error:
                    _aside(str(error))
        _aside("")

    def say(self, text: str) -> None:
        """A reply that is cut short stays in the conversation as far as it was shown."""
        question = {"role": "user", "content": text}
        path, body = "/completions", dict[str, Any](prompt=text)
        if self._opening is not None:
            path, body = "/chat/completions", {"messages": [*self._opening, *self._turns, question]}
        reasoning, answer = _Passage(sys.stderr, dim=sys.stderr.isatty()), _Passage(sys.stdout, dim=False)
        finish = None
        try:
            with closing(self._client.stream(path, self._options | body)) as choices:
                for choice in choices:
                    reasoning.write(choice.delta.reasoning or choice.delta.reasoning_content or "")
                    if piece := choice.delta.content or choice.text:
                        reasoning.end()
                        answer.write(piece)
                    finish = choice.finish_reason or finish
        finally:
            if answer.pieces or finish:
                self._turns += [question, {"role": "assistant", "content": "".join(answer.pieces)}]
            reasoning.end()
            answer.end()
        if finish == "length" and self._opening is not None:
            _aside("(cut off by --max-tokens or the model's context)")

    def _take(self, line: str) -> None:
        if line.strip() == "/clear" and self._opening is not None:
            self._turns.clear()
        elif line.strip():
            self.say(line)


class _Passage:
    """Streamed text, which ends on a line's end."""

    def __init__(self, stream: TextIO, dim: bool) -> None:
        self.pieces: list[str] = []
        self._stream = stream
        self._style = "\x1b[2m{}\x1b[0m" if dim else "{}"
        self._mid_line = False

    def write(self, text: str) -> None:
        if text:
            self.pieces.append(text)
            self._mid_line = not text.endswith("\n")
            print(self._style.format(printable(text)), end="", file=self._stream, flush=True)

    def end(self) -> None:
        if self._mid_line:
            self._mid_line = False
            print(file=self._stream, flush=True)


def _aside(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
