"""Tokens to text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Callable


class Detokenizer:
    """Holds back the bytes of an unfinished character, at most three. Broken ones become U+FFFD."""

    __slots__ = ("_held", "_spell")

    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell
        self._held = b""

    def push(self, token: int) -> str:
        data = self._held + self._spell(token)
        text, used = utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
