"""The part of a model that one worker holds."""

import msgspec


class Span(msgspec.Struct, frozen=True, array_like=True):
    """The half-open range [start, stop). It may be empty."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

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
