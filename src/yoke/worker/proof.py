"""Before any weight is read, every rank runs each collective that it will use, and checks the values."""

import statistics
import time

import torch
from torch import Tensor

from yoke.backends.collectives import Collectives
from yoke.errors import StartError
from yoke.protocol import Timing
from yoke.shard import Place

WIDTH = 4096
ROWS = 512  # a long prompt's step. NCCL sets up other buffers for it than for one row, and only on first use.
_REPEATS = 9


class Proof:
    def __init__(self, collectives: Collectives, place: Place, device: torch.device) -> None:
        self._collectives, self._place, self._device = collectives, place, device

    def check_values(self, rows: int) -> None:
        collectives, place, stage = self._collectives, self._place, self._place.stage
        for height in (1, rows):
            total = self._pattern(place.rank, height)
            collectives.all_reduce(total)
            self._expect("sum", total, self._total(height))
            gathered = collectives.all_gather(self._pattern(place.rank, height))
            if place.speaks:
                self._expect("gather", gathered, torch.stack([self._pattern(rank, height) for rank in stage]))
        tokens = torch.full((rows,), place.rank, device=self._device)
        collectives.broadcast(tokens)
        self._expect("broadcast", tokens, torch.full_like(tokens, stage.start))
        if place.before:
            stream = self._pattern(place.rank, rows)
            collectives.receive(stream)
            self._expect("hand-over", stream, self._pattern(place.before.start, rows))
        if place.after:
            collectives.send(self._pattern(place.rank, rows))

    def check_capture(self) -> None:
        """A graph must hold a step's collectives, and repeat them on new values."""
        collectives, place, graph = self._collectives, self._place, torch.cuda.CUDAGraph()
        incoming, total, outgoing = torch.zeros(3, 1, WIDTH, device=self._device)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            if place.before:
                collectives.receive(incoming)
            collectives.all_reduce(total)
            if place.after:
                collectives.send(outgoing)
        total[:] = outgoing[:] = self._pattern(place.rank, 1)
        graph.replay()
        self._expect("replayed sum", total, self._total(1))
        if place.before:
            self._expect("replayed hand-over", incoming, self._pattern(place.before.start, 1))

    def time_sums(self) -> list[Timing]:
        timings = []
        for rows in (1, ROWS):
            values, seconds = torch.zeros(rows, WIDTH, device=self._device), []
            for _ in range(_REPEATS):
                began = time.perf_counter()
                self._collectives.all_reduce(values)
                values[0, 0].item()  # waits for a card
                seconds.append(time.perf_counter() - began)
            timings.append(Timing(values.nbytes, statistics.median(seconds)))
        return timings

    def _pattern(self, rank: int, rows: int) -> Tensor:
        """Small integers, so that sums are exact in any order."""
        return (torch.arange(rows * WIDTH) % 251 + rank).view(rows, WIDTH).float().to(self._device)

    def _total(self, rows: int) -> Tensor:
        stage = self._place.stage
        return self._pattern(0, rows) * len(stage) + sum(stage)

    def _expect(self, name: str, found: Tensor, expected: Tensor) -> None:
        if not torch.equal(found, expected):
            raise StartError(f"The {name} gave worker {self._place.rank} wrong values.", "collectives-failed")
