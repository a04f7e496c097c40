"""`make soak`: every kind of request against a server whose workers are killed and frozen."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from soak.cases import save_model
from soak.rounds import soak


def report(run):
    totals = {name: run.counts[name] for name in ("requests", "lost", "wrong")} | run.readings[-1]
    print(f"Round {len(run.readings)}:", ", ".join(f"{name} {n}" for name, n in totals.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the requests and faults, not of their timing")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seconds", type=float, default=45, help="of load in a round")
    parser.add_argument("--cases", type=int, default=40, help="new requests in a round")
    parser.add_argument("--worker-timeout", type=int, default=15)
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        run = soak(save_model(Path(folder)), **vars(options), report=report)
    for problem in run.problems[:20]:
        print(problem)
    print(f"\n{(time.monotonic() - began) / 60:9.1f}  minutes")
    for name, count in sorted(run.counts.items()):
        print(f"{count:9,}  {name}")
    sys.exit(bool(run.problems))


main()
