"""A step, from when it is scheduled until it retires."""

from dataclasses import dataclass, field

from yoke.core.request import Request
from yoke.protocol import Admission, Chunk, Step


@dataclass(slots=True)
class Flight:
    """`requests` and `chunks` run in parallel."""

    number: int
    admissions: list[Admission] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    pixels: dict[bytes, bytes] = field(default_factory=dict)
    tokens: int = 0

    def step(self, epoch: int) -> Step:
        return Step(epoch, self.number, self.admissions, self.chunks, self.pixels)
