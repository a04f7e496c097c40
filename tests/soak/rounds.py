"""The soak, round by round.

A round makes new requests and has each answered alone. Then a crowd of clients sends them again and again
while workers are killed and frozen. At its end the server comes to rest, and its resources are read. The
last rounds have no faults, since a restart would hide a worker's leak.
"""

import itertools
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from threading import Event

import psutil
from serving import eventually, serving
from soak import clients
from soak.cases import make_cases
from soak.clients import PATIENCE
from soak.replies import REFUSED, Lost

_FLAGS = [
    *("-tp", 2, "--distributed-executor-backend", "mp", "--max-model-len", 1024, "--block-size", 16),
    *("--num-gpu-blocks-override", 80, "--max-num-seqs", 12, "--max-num-batched-tokens", 96),
]
_CROWDS = (16, 4, 32, 8)  # only a small one leaves room for drafts
_FAULTS = ("workers killed", "workers frozen", "workers killed", "workers killed again while starting")
_METRICS = {
    "preemptions": "vllm:num_preemptions_total",
    "restarts": "yoke:worker_restarts_total",
    "tokens": "vllm:generation_tokens_total",
    "tokens from drafts": "vllm:spec_decode_num_accepted_tokens_total",
    "prompt tokens from the cache": "vllm:prefix_cache_hits_total",
}
# What a resource may gain after its first reading. Thread pools and heaps fill up only by chance.
_SLACK = {"processes": 0, "descriptors": 0, "threads": 14, "server MiB": 40, "worker MiB": 40}


class Soak:
    def __init__(self, server, seed):
        self.counts = Counter(dict.fromkeys(["requests", "lost", "wrong"], 0))
        self.problems, self.readings, self._calm = [], [], 0
        self._server, self._rng = server, random.Random(seed)
        self._faults, self._crowds = itertools.cycle(_FAULTS), itertools.cycle(_CROWDS)

    def round(self, seconds, count, *, faults):
        cases = [(case, self._alone(case)) for case in make_cases(self._rng, count)]
        deadline, over = time.monotonic() + seconds, Event()
        seeds = [self._rng.getrandbits(64) for _ in range(1 + next(self._crowds))]
        rng, *others = map(random.Random, seeds)
        with ThreadPoolExecutor(len(others)) as pool:
            crowd = [pool.submit(self._client, cases, each, over) for each in others]
            try:
                while True:
                    time.sleep(seconds * rng.uniform(0.05, 0.2))
                    if faults:
                        self._strike(rng)
                    if time.monotonic() > deadline:
                        break
            finally:
                over.set()
        for client in crowd:
            self.counts.update(client.result())
        self.readings.append(self._rest())
        self._calm += not faults

    def conclude(self):
        metrics = self._server.open("/metrics").getresponse().read().decode()
        for name, metric in _METRICS.items():
            self.counts[name] = int(float(re.search(rf"^{metric}{{.*}} (.*)", metrics, re.MULTILINE)[1]))
        for name, slack in _SLACK.items():
            first = self.readings[-self._calm if name == "worker MiB" else (len(self.readings) - 1) // 4][
                name
            ]
            if self.readings[-1][name] > first + slack:
                self.problems.append(f"grew: {name}, from {first} to {self.readings[-1][name]}")
        if "Traceback" in (log := self._server.log):
            self.problems.append(log[log.index("Traceback") :][:4000])

    def _alone(self, case):
        """Its own salt keeps the cache out of it."""
        body = case.body | {"stream": False, "cache_salt": str(self._rng.random())}
        reply = clients.read(self._server, case.route, body)
        assert (reply == REFUSED) == case.bad, case
        return reply

    def _client(self, cases, rng, over):
        counts = Counter()
        while not over.is_set():
            (route, body, bad), expected = rng.choice(cases)
            body = body | {"stream": rng.random() < 0.6, "priority": rng.choice([0, 0, 0, -1, 1])}
            manner = rng.choices(["prompt readers", "slow readers", "disconnects"], [15, 2, 3])[0]
            counts.update(["requests", route, manner, *["bad requests"] * bad])
            try:
                if manner == "disconnects":
                    clients.hang_up(self._server, route, body, rng)
                    continue
                if manner == "slow readers":
                    reply = clients.read_slowly(self._server, route, body, rng)
                else:
                    reply = clients.read(self._server, route, body)
            except (Lost, OSError, HTTPException) as error:
                counts["lost"] += 1
                self.problems.append(f"lost: {error!r} for {route} {body}")
                over.wait(1)
                continue
            if reply != expected:
                counts["wrong"] += 1
                self.problems.append(f"wrong: {reply} in place of {expected} for {route} {body}")
        return counts

    def _strike(self, rng):
        """Returns once tokens flow again, which keeps the faults below the restart cap."""
        self._await_tokens()
        fault, old = next(self._faults), self._server.workers()
        self.counts[fault] += 1
        victim = rng.choice(old)
        victim.suspend() if fault == "workers frozen" else victim.kill()
        self._await(lambda: set(self._server.workers()) - set(old), "new workers")
        if fault == "workers killed again while starting":
            time.sleep(rng.uniform(0.2, 2))
            rng.choice(self._server.workers()).kill()
        self._await_tokens()

    def _await_tokens(self):
        self._server.wait_healthy(PATIENCE)
        before = self._status()["generated_tokens"]
        self._await(lambda: self._status()["generated_tokens"] > before, "a token")

    def _rest(self):
        server = psutil.Process(self._server.process.pid)

        def is_empty():
            status = self._status()
            held = status["running"] or status["waiting"] or status["cache_tokens_used"]
            return (
                status["health"] == "ready" and not held and not self._server.call("/load")[1]["server_load"]
            )

        self._await(is_empty, "every request and block to be let go")
        self._await(lambda: len(server.net_connections()) == 1, "every connection to close")
        workers = self._server.workers()
        return {
            "processes": 1 + len(workers),
            "descriptors": sum(process.num_fds() for process in (server, *workers)),
            "threads": sum(process.num_threads() for process in (server, *workers)),
            "server MiB": server.memory_info().rss >> 20,
            "worker MiB": sum(worker.memory_info().rss for worker in workers) >> 20,
        }

    def _status(self):
        return self._server.call("/status")[1]

    def _await(self, condition, subject):
        assert eventually(condition, PATIENCE), f"Waited in vain for {subject}.\n{self._server.log[-4000:]}"


def soak(model, *, seed, minutes, seconds, cases, worker_timeout, report=lambda _: None):
    """A round has that many new `cases`, and its crowd stays for `seconds`. There are at least four."""
    with serving(model, *_FLAGS, "--worker-timeout", worker_timeout) as server:
        run, began = Soak(server, seed), time.monotonic()
        for faults, share in ((True, 0.75), (False, 1)):
            least = len(run.readings) + 2
            while len(run.readings) < least or time.monotonic() < began + 60 * minutes * share:
                run.round(seconds, cases, faults=faults)
                report(run)
        run.conclude()
    return run
