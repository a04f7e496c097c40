"""The parts of a model, and the workers that hold them."""

from collections.abc import Iterator

import msgspec


class Span(msgspec.Struct, frozen=True, array_like=True):
    """The half-open range [start, stop). It may be empty."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop))

    def __str__(self) -> str:
        return f"{self.start}-{self.stop - 1}" if len(self) > 1 else str(self.start) if self else "none"

    def times(self, size: int) -> "Span":
        """From whole items, such as heads, to their columns."""
        return Span(self.start * size, self.stop * size)

    def plus(self, offset: int) -> "Span":
        return Span(self.start + offset, self.stop + offset)


class Shard(msgspec.Struct, frozen=True):
    """Explicit ranges, so that nothing has to divide by the number of devices."""

    layers: Span
    heads: Span
    kv_heads: Span  # those that `heads` read; a neighbour may hold a copy of the first or last
    mlp: Span
    vocab: Span
    experts: Span = Span(0, 0)  # whole ones, the same in each sparse layer


class Plan(msgspec.Struct, frozen=True):
    """Who holds what. Ranks are numbered stage by stage, and the ranks of a node are consecutive."""

    shards: list[Shard]  # by rank
    nodes: list[int]  # by rank
    cards: list[int | None]  # by rank, among its node's; None on the CPU
    stages: list[Span]  # the ranks of each stage of the pipeline

    @property
    def depth(self) -> int:
        """Steps in flight: one for each stage, and one more to hide the core's work."""
        return len(self.stages) + 1

    def ranks_on(self, node: int) -> list[int]:
        return [rank for rank, home in enumerate(self.nodes) if home == node]

    def sharers(self) -> list[list[int]]:
        """The ranks, grouped by the memory that they draw on."""
        groups: dict[tuple[int, int | None], list[int]] = {}
        for rank, home in enumerate(zip(self.nodes, self.cards, strict=True)):
            groups.setdefault(home, []).append(rank)
        return list(groups.values())


class Place:
    """One rank's view of a plan."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self.plan, self.rank, self.shard = plan, rank, plan.shards[rank]
        self.index = next(index for index, stage in enumerate(plan.stages) if rank < stage.stop)
        self.stage = plan.stages[self.index]
        self.before = plan.stages[self.index - 1] if self.index else None
        self.after = plan.stages[self.index + 1] if self.index + 1 < len(plan.stages) else None
        # A stage's first rank speaks for it: it passes the stream on or, in the last stage, samples.
        self.speaks = rank == self.stage.start
