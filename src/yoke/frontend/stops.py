"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopFilter:
    """Passes text on up to the first stop, and holds back only what could still become one.

    The first stop is the one that ends first, or the longest of those that end together, so the
    result does not depend on where the pieces are cut.
    """

    def __init__(self, stops: Iterable[str], keep_stop: bool) -> None:
        self._stops = sorted(stops)
        self._initials = {stop[0] for stop in self._stops}
        self._keep_stop = keep_stop
        self._held = ""  # a beginning of some stop
        self.found: str | None = None

    def push(self, piece: str, armed: bool = True) -> str:
        """The text that is now safe to show. A stop that ends while not `armed` is ordinary text."""
        if not self._held and self._initials.isdisjoint(piece):
            return piece
        seen, window = len(self._held), self._held + piece
        matches = [
            (start + len(stop), start)
            for stop in (self._stops if armed else ())
            if (start := window.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.found, self._held = window[start:end], ""
            return window[: end if self._keep_stop else start]
        safe = next((at for at in range(len(window)) if self._begins_a_stop(window, at)), len(window))
        self._held = window[safe:]
        return window[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, window: str, at: int) -> bool:
        if window[at] not in self._initials:
            return False
        tail = window[at:]
        place = bisect_left(self._stops, tail)  # the stops that begin with `tail` sort right after it
        return place < len(self._stops) and self._stops[place].startswith(tail)
