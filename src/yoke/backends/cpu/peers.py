"""The collectives of the `cpu` back end.

The ranks of a stage that share a host share a board in memory. Each writes its own part, all meet, and
then each can read every part. Where a stage spans hosts, each host's first rank, its courier, swaps
parts with the other couriers between two meetings. Parts are summed in the order of rank, so the bits
do not depend on which ranks share a host.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from yoke.backends.batch import Indices
from yoke.backends.cpu import sync
from yoke.backends.cpu.arena import Arena, round_up
from yoke.backends.cpu.jit import Floats, Ints, helper
from yoke.backends.cpu.simd import LANES, PANEL, load, store
from yoke.backends.cpu.tape import Buffer, Jobs, Kernel, Tape
from yoke.backends.cpu.team import Team
from yoke.backends.network import Network
from yoke.shard import Place, Plan, Span

Shape = tuple[int, int]
_SUMMED_ROWS = 8  # in a job


class _Board:
    def __init__(self, memory: Arena, ranks: int, depth: int, stream: Shape, logits: Shape) -> None:
        rows, stride = stream[0], round_up(stream[1], PANEL)
        self.meetings = memory.zeros((2,), np.int64)
        # Two sets in turn: a rank may write its next part while another still sums the last.
        self.parts = memory.zeros((2, ranks, rows, stride), np.float32)
        self.logits = memory.zeros((logits[0], round_up(logits[1], PANEL)), np.float32)
        self.tokens = memory.zeros((logits[0],), np.int64)
        # The stream from the stage before, with a slot for each step that can be in flight.
        self.arrivals = memory.zeros((2,), np.int64)
        self.inbox = memory.zeros((depth, rows, stride), np.float32)


class Peers:
    def __init__(
        self, place: Place, stream: Shape, logits: Shape, memory: Arena, team: Team, network: Network
    ) -> None:
        plan = place.plan
        self._place, self._team, self._network = place, team, network
        self._boards = [_Board(memory, len(stage), plan.depth, stream, logits) for stage in plan.stages]
        self._board = self._boards[place.index]
        self._remote = _by_host(plan, place.stage)
        self._local = self._remote.pop(plan.nodes[place.rank])
        self._is_courier = place.rank == self._local.start
        self._sums = self._received = self._sent = 0
        self.logits = self._board.logits

    def meet(self, tape: Tape) -> None:
        """No rank of this stage and host goes on until all have come this far."""
        if len(self._local) > 1:
            tape.call(_meet, Jobs(), signal=self._board.meetings, members=len(self._local))

    @contextmanager
    def summing(self, tape: Tape, total: Buffer, *, add: bool) -> Iterator[Buffer]:
        """Yields the buffer for this rank's part of `total`. A stage of one rank gets `total` itself."""
        stage = self._place.stage
        if len(stage) == 1:
            yield total
            return
        parts = self._board.parts[self._sums % 2]
        self._sums += 1
        yield Buffer(parts[self._place.rank - stage.start], total.width, total.count)

        def swap() -> None:
            def parcel(ranks: Span) -> list[np.ndarray]:
                return [parts[rank - stage.start, : total.count[0]] for rank in ranks]

            self._network.exchange(
                sends={ranks.start: parcel(self._local) for ranks in self._remote.values()},
                receives={ranks.start: parcel(ranks) for ranks in self._remote.values()},
            )

        self._publish(tape, swap)
        tape.call(
            _sum,
            Jobs(total.count, _SUMMED_ROWS),
            count=total.count,
            parts=parts,
            ranks=len(stage),
            part_size=parts[0].size,
            add=add,
            y=total.array,
            stride=total.stride,
        )

    @contextmanager
    def gathering(self, tape: Tape, count: Indices) -> Iterator[Buffer]:
        """Yields this rank's columns of `logits`, all of which the stage's first rank then has."""
        place, vocab = self._place, self._place.shard.vocab
        assert vocab.start % PANEL == 0 or not vocab, "a product writes whole panels"
        self.meet(tape)  # the first rank may still be reading the last logits
        yield Buffer(self.logits[:, vocab.start :], len(vocab), count)

        def columns(ranks: Span) -> np.ndarray:
            shards = place.plan.shards
            return self.logits[
                : count[0], shards[ranks.start].vocab.start : shards[ranks.stop - 1].vocab.stop
            ]

        def collect() -> None:
            if not place.speaks:
                self._network.exchange(sends={place.stage.start: [columns(self._local).copy()]})
                return
            shares = {ranks.start: [columns(ranks).copy()] for ranks in self._remote.values()}
            self._network.exchange(receives=shares)
            for ranks in self._remote.values():
                columns(ranks)[...] = shares[ranks.start][0]

        self._publish(tape, collect)

    def share(self, tokens: Indices) -> Indices:
        """The first rank's tokens."""
        if len(self._place.stage) == 1:
            return tokens
        posted = self._board.tokens[: len(tokens)]
        if self._place.speaks:
            posted[:] = tokens
            self._network.exchange(sends={ranks.start: [posted] for ranks in self._remote.values()})
        elif self._is_courier:
            self._network.exchange(receives={self._place.stage.start: [posted]})
        self._team.run(_meet, 1, signal=self._board.meetings, members=len(self._local))
        return posted.copy()

    def send(self, x: Buffer) -> None:
        place, rows = self._place, x.array[: x.count[0]]
        assert place.after and place.speaks
        hosts = _by_host(place.plan, place.after)
        if hosts.pop(place.plan.nodes[place.rank], None):
            board = self._boards[place.index + 1]
            board.inbox[self._sent % len(board.inbox), : len(rows)] = rows
            self._team.run(_meet, 1, signal=board.arrivals, members=1)
        self._network.exchange(sends={ranks.start: [rows] for ranks in hosts.values()})
        self._sent += 1

    def receive(self, x: Buffer) -> None:
        place, board = self._place, self._board
        assert place.before
        rows = board.inbox[self._received % len(board.inbox), : x.count[0]]
        self._received += 1
        if self._is_courier and place.plan.nodes[place.before.start] != place.plan.nodes[place.rank]:
            self._network.exchange(receives={place.before.start: [rows]})
            self._team.run(_meet, 1, signal=board.arrivals, members=1)
        self._team.run(_await, 1, signal=board.arrivals, count=self._received)
        x.array[: len(rows)] = rows

    def _publish(self, tape: Tape, between_hosts: Callable[[], None]) -> None:
        self.meet(tape)
        if self._remote:
            if self._is_courier:
                tape.interlude(between_hosts)
            self.meet(tape)


def _by_host(plan: Plan, stage: Span) -> dict[int, Span]:
    hosts: dict[int, Span] = {}
    for rank in stage:
        node = plan.nodes[rank]
        hosts[node] = Span(hosts[node].start if node in hosts else rank, rank + 1)
    return hosts


@helper
def _reach(signal: Ints, count: int) -> None:
    seen = sync.read(signal)
    while seen < count:
        sync.wait(signal, seen)
        seen = sync.read(signal)


@Kernel
def _meet(job: int, scratch: Floats, signal: Ints, members: int) -> None:
    _reach(signal, -(-sync.notify(signal) // members) * members)


@Kernel
def _await(job: int, scratch: Floats, signal: Ints, count: int) -> None:
    _reach(signal, count)


@Kernel
def _sum(
    job: int,
    scratch: Floats,
    count: Ints,
    parts: Floats,
    ranks: int,
    part_size: int,
    add: int,
    y: Floats,
    stride: int,
) -> None:
    for i in range(job * _SUMMED_ROWS * stride, min(count[0], (job + 1) * _SUMMED_ROWS) * stride, LANES):
        v = load(parts + i)
        for rank in range(1, ranks):
            v += load(parts + (rank * part_size + i))
        store(y + i, load(y + i) + v if add else v)
