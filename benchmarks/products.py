"""The cpu product in each weight format, beside the rate at which this machine reads memory.

python benchmarks/products.py [--rows 1 32 512] [--shape OUTPUTS INPUTS]
"""

import argparse
import os
import time
from collections.abc import Callable

import numpy as np
import torch

from yoke.backends.cpu.arena import Arena
from yoke.backends.cpu.jit import Floats
from yoke.backends.cpu.matrix import PackedMatrix
from yoke.backends.cpu.product import SCRATCH_FLOATS, STORE
from yoke.backends.cpu.simd import ACTIVATION, LANES, load, splat, store
from yoke.backends.cpu.tape import Kernel, Tape
from yoke.backends.cpu.team import Team
from yoke.backends.weights import Quantized, Weight

BYTES = 400 << 20  # of each format, so that no cache holds them
THREADS = len(os.sched_getaffinity(0))


@Kernel
def read(job: int, scratch: Floats, memory: Floats, length: int, streams: int) -> None:
    sums, share = splat(0), length // streams
    for i in range(0, share, LANES):
        v = splat(0)
        for stream in range(streams):
            v += load(memory + (job * length + stream * share + i))
        sums += v
    store(scratch, sums)


def best_seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times)


def memory_rate(team: Team) -> float:
    """Bytes a second, with as many sequential streams as suit the processor."""
    memory = Arena().zeros((BYTES // 4,), np.float32)
    memory[:] = 1
    length = len(memory) // THREADS // 1024 * 1024
    return BYTES / min(
        best_seconds(lambda n=n: team.run(read, THREADS, memory=memory, length=length, streams=n))
        for n in (1, 2, 4, 8)
    )


def formats(outputs: int, inputs: int) -> dict[str, Weight]:
    values, rows, groups = (
        torch.randn(outputs, inputs),
        torch.ones(outputs, 1),
        torch.ones(outputs, -(-inputs // 128)),
    )
    return {
        "bf16": values.bfloat16(),
        "int8": Quantized("int8", (values * 30).to(torch.int8), rows, inputs),
        "fp8": Quantized("fp8", values.to(torch.float8_e4m3fn), rows, inputs),
        "int4/128": Quantized("int4", (values.abs() * 3).clamp(max=15).to(torch.uint8), groups, 128, groups),
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 32, 512])
    parser.add_argument("--shape", type=int, nargs=2, default=[4096, 2048])
    options = parser.parse_args()
    team = Team(THREADS, SCRATCH_FLOATS, Arena())
    limit = memory_rate(team)
    print(f"Memory: {limit / 1e9:.1f} GB/s. For each number of rows: share of that rate, and GFLOP/s.")
    for name, weight in formats(*options.shape).items():
        arena = Arena()
        matrices = [PackedMatrix(weight, None, 1, arena, team)]
        matrices += [PackedMatrix(weight, None, 1, arena, team) for _ in range(BYTES // matrices[0].nbytes)]
        cells = []
        for rows in options.rows:
            tape, used = Tape(Arena()), matrices if rows < 100 else matrices[: len(matrices) // 4]
            x = tape.buffer(rows, weight.shape[1], ACTIVATION, np.array([rows]))
            y = tape.like(x, weight.shape[0], np.float32)
            x.array[:] = 1 if ACTIVATION is np.float32 else 0x3F80
            for matrix in used:
                matrix.multiply(tape, x, y, STORE)
            rate = len(used) / best_seconds(lambda tape=tape: team.replay(tape))
            operations = 2 * rows * weight.shape[0] * weight.shape[1]
            cells.append(f"{rows}: {rate * matrices[0].nbytes / limit:4.0%} {rate * operations / 1e9:4.0f}")
        print(f"{name:9}", *cells, sep="   ")


if __name__ == "__main__":
    main()
