"""A server's time from launch to first token, its memory and its idle load.

python benchmarks/footprint.py [the arguments of `yoke serve`]
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

import psutil

IDLE_SECONDS = 10


def first_token(port: int, server: psutil.Popen) -> None:
    body = json.dumps({"prompt": "Hello", "max_tokens": 1}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        try:
            direct.open(f"http://127.0.0.1:{port}/v1/completions", body).close()
            return
        except OSError:
            time.sleep(0.02)
    sys.exit("The server exited.")


def measure(label: str, cache: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "yoke", "serve", *sys.argv[1:], "--port", str(port)]
    began = time.perf_counter()
    server = psutil.Popen(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, stderr=subprocess.DEVNULL)
    try:
        first_token(port, server)
        print(f"{label}: first token after {time.perf_counter() - began:.1f} s")
        family = [server, *server.children(recursive=True)]
        print("  proportional memory, MB:", *(round(each.memory_full_info().pss / 1e6) for each in family))
        before = sum(sum(each.cpu_times()[:2]) for each in family)
        time.sleep(IDLE_SECONDS)
        used = sum(sum(each.cpu_times()[:2]) for each in family) - before
        print(f"  idle: {used / IDLE_SECONDS:.2%} of a core")
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as kernels:
        measure("Kernels not compiled", kernels)
        measure("Kernels cached", kernels)
