"""A worker's loop: launch the steps that come, and report those that end."""

import math
import time
from collections import deque
from collections.abc import Set
from typing import NoReturn

from yoke.backends.base import Backend
from yoke.protocol import Step
from yoke.worker.link import Link
from yoke.worker.runner import Launch, Runner

_GLANCE_SECONDS = 5e-5  # between looks at a running step and at the link, which no one call can wait on
_PATIENCE_SECONDS = 0.015  # after which an idle device goes on without the masks that have not come


class Steps:
    def __init__(self, link: Link, backend: Backend, runner: Runner, *, reports: bool) -> None:
        self._link, self._backend, self._runner, self._reports = link, backend, runner, reports
        self._launches: deque[Launch] = deque()

    def run(self) -> NoReturn:
        launches = self._launches
        while True:
            if launches and (len(launches) == self._backend.depth or launches[0].end.query()):
                self._finish()
            elif not launches or self._link.pending():
                launches.append(self._runner.launch(self._link.receive(Step), self._catch_up))
            else:
                time.sleep(_GLANCE_SECONDS)

    def _finish(self) -> None:
        result = self._launches.popleft().finish()
        if self._reports:
            self._link.send(result)

    def _catch_up(self, step: int, rows: Set[int]) -> dict[int, list[bytes]]:
        """The device has this step's forward pass to do meanwhile."""
        while self._launches:
            self._finish()
        masks, forward, deadline = self._link.masks(step), self._backend.mark(), math.inf
        while not rows <= masks.keys():
            if deadline == math.inf and forward.query():
                deadline = time.monotonic() + _PATIENCE_SECONDS
            if not self._link.listen(milliseconds=1) and time.monotonic() > deadline:
                break
        return masks
