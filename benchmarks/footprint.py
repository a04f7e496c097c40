"""A server's time from launch to first token, its memory and its idle load.

python benchmarks/footprint.py [the arguments of `yoke serve`]
"""

import asyncio
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from servers import YOKE, post, server

IDLE_SECONDS = 5


def peak_bytes(process: psutil.Process) -> int:
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def measure(label: str, cache: str) -> None:
    began = time.perf_counter()
    with server(*sys.argv[1:], NUMBA_CACHE_DIR=cache) as (port, process):
        asyncio.run(post(port, "/v1/completions", {"prompt": "Hello", "max_tokens": 1}))
        print(f"{label}: first token after {time.perf_counter() - began:.1f} s")
        family = [process, *process.children(recursive=True)]
        print("  proportional memory, MB:", *(round(each.memory_full_info().pss / 1e6) for each in family))
        print("  peak resident memory, MB:", *(round(peak_bytes(each) / 1e6) for each in family))
        before = sum(sum(each.cpu_times()[:2]) for each in family)
        time.sleep(IDLE_SECONDS)
        used = sum(sum(each.cpu_times()[:2]) for each in family) - before
        print(f"  idle: {used / IDLE_SECONDS:.2%} of a core")


if __name__ == "__main__":
    began = time.perf_counter()
    subprocess.run([*YOKE, "--help"], check=True, capture_output=True)
    print(f"yoke --help: {time.perf_counter() - began:.2f} s")
    with tempfile.TemporaryDirectory() as kernels:
        measure("Kernels not compiled", kernels)
        measure("Kernels cached", kernels)
