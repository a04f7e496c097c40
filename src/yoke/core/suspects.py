"""Finds the request that crashes the workers, if one does."""

from collections import deque
from collections.abc import Iterable, Iterator

from yoke.core.flight import Flight
from yoke.core.request import Request

# Crashes with a request in flight and no token for it in between.
_SUSPECT = 2
_GUILTY = _SUSPECT + 2


class Suspects:
    """While there are any, the first runs alone, until it gets a token or is found guilty."""

    def __init__(self) -> None:
        self._queue: deque[Request] = deque()

    @property
    def first(self) -> Request | None:
        return self._queue[0] if self._queue else None

    def judge(self, flights: Iterable[Flight], requests: list[Request]) -> list[Request]:
        """These steps were lost in a crash. Returns the guilty among the open requests."""
        for request in {request for flight in flights for request in flight.requests}:
            request.crashes += 1
        self._queue = deque(request for request in requests if _SUSPECT <= request.crashes < _GUILTY)
        return [request for request in requests if request.crashes >= _GUILTY]

    def release(self) -> Iterator[Request]:
        """Those that have had their turn."""
        while self._queue and (self._queue[0].ended or not self._queue[0].crashes):
            yield self._queue.popleft()
