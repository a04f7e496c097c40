"""Limits of the host, and workers that are lost for no stated reason."""

from yoke.causes.cause import Cause, hint, likely, sure
from yoke.causes.context import TIMED_OUT

_KILLED = (
    "{exit code|exitcode|return code|exit status|exited with code} {|:|=} {-9|137}",
    "{Signal 9 (SIGKILL) received|terminated with signal SIGKILL|died with <Signals.SIGKILL}",
    "exited on signal 9",
)
# Engines and launchers also kill what is left of a job that has failed.
_CLEARING_UP = ("hit an exception", "Got fatal signal", "Received sigquit", "forcefully exiting via")

CAUSES = (
    Cause(
        id="host-oom-kill",
        signs=(
            sure(
                "killed due to {memory pressure|the node running low on memory}",
                "OOMKilled",
                "out of memory: Kill",
                "{invoked oom-killer|oom-kill:constraint|killed by the OOM killer}",
                "Detected # {oom-kill|oom_kill} event",
                "RayOutOfMemoryError",
                "DefaultCPUAllocator: {can't allocate|not enough} memory",
                unless=("OOMKilled: false",),
            ),
            likely(*_KILLED, unless=(*TIMED_OUT, *_CLEARING_UP)),
            likely("unable to mmap ... Cannot allocate memory", "std::bad_alloc"),
            hint(*_KILLED, "killed by SIGKILL by OOM killer"),
            hint("Killed", unless=(*_CLEARING_UP, "OOMKilled: false")),
        ),
        explanation="The host or the container ran out of RAM, and a process was killed. A bare `Killed` or "
        "exit code -9 or 137 makes that likely, and `dmesg` confirms it.",
        remedy="Lower `--kv-cache-memory-bytes` on a CPU, or give the host or container more memory. For "
        "vLLM, lower `--swap-space`.",
    ),
    Cause(
        id="too-few-files",
        signs=(sure("Too many open files"),),
        explanation="The process has reached its limit of open files. Every connection and every worker "
        "counts against it.",
        remedy="Raise the hard limit: `ulimit -n 65536`, Docker's `--ulimit nofile=65536`, or systemd's "
        "`LimitNOFILE=65536`.",
    ),
    Cause(
        id="worker-crashed",
        signs=(hint("Worker # (pid #) {exited with status|was ended by signal}"),),
        explanation="A worker process ended unasked. Signal 9 most often means that the host ran out of "
        "memory.",
        remedy="Read what the worker printed just before, and `dmesg`. Yoke restarts workers up to "
        "`--max-restarts` times in a row; report a crash that repeats, with `yoke collect-env`.",
        symptom=True,
    ),
    Cause(
        id="worker-hung",
        signs=(hint("No worker has made progress for # s", "Worker # has not responded for # s"),),
        explanation="No worker made progress for `--worker-timeout` seconds. One is stopped, starved of "
        "processor time, swapping, or stuck in a collective.",
        remedy="On a slow or crowded host, raise `--worker-timeout`. Otherwise run `yoke doctor` with the "
        "same flags.",
        symptom=True,
    ),
)
