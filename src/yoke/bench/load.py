"""Sends requests on a schedule and times them, whatever answers them."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from time import perf_counter

from tqdm import tqdm


@dataclass
class Timing:
    """One request. Times are from `perf_counter`."""

    start: float = field(default_factory=perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of each chunk with output
    end: float = math.nan
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


@dataclass
class Run:
    timings: list[Timing]
    seconds: float


# Sends one fresh request, and fills in its timing.
Send = Callable[[Timing], Awaitable[None]]


def arrival_times(count: int, rate: float, random: Random) -> list[float]:
    """A Poisson process from time 0. An infinite rate sends everything at once."""
    times = [0.0]
    while len(times) < count:
        times.append(times[-1] + random.expovariate(rate))
    return times


async def run_waves(send: Send, waves: Sequence[Sequence[float]], concurrency: int) -> Run:
    """Each wave lists its requests' arrival times, and begins when the one before has ended.

    A request's clock starts when it is sent, so waiting for the `concurrency` limit is not counted.
    """
    slots = asyncio.Semaphore(concurrency)

    async def timed(delay: float) -> Timing:
        await asyncio.sleep(delay)
        async with slots:
            timing = Timing()
            await send(timing)
            timing.end = perf_counter()
        bar.update()
        return timing

    timings: list[Timing] = []
    with tqdm(total=sum(map(len, waves)), unit="request", leave=False, disable=None) as bar:
        start = perf_counter()
        for wave in waves:
            timings += await asyncio.gather(*map(timed, wave))
        return Run(timings, perf_counter() - start)
