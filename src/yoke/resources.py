"""The memory and cores that this process may really use, in a container too."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def free_memory() -> int:
    """Bytes that can be taken without swapping or being killed."""
    free: int = psutil.virtual_memory().available
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=True))
            # Cached files are given back under pressure, so only anonymous memory counts as used.
            free = min(free, int(limit[0]) - int(usage.get("anon") or usage.get("total_rss", "0")))
    return max(free, 0)


class Core(NamedTuple):
    numa_node: str
    cpus: list[int]  # its logical processors


def cores() -> list[Core]:
    """The physical cores that the affinity mask allows, node by node."""
    found: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}")
        node = "".join(path.name for path in folder.glob("node*"))
        siblings = "".join(_words(folder / "topology/thread_siblings_list")) or str(cpu)
        found.setdefault((node, siblings), []).append(cpu)
    return sorted(Core(node, cpus) for (node, _), cpus in found.items())


def usable_cores() -> int:
    """How many threads can be kept busy, given the cores and the cgroups' quota."""
    usable = len(cores())
    for group in _groups("cpu"):
        limit = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(
            group / "cpu.cfs_period_us"
        )
        if limit and limit[0].isdigit():
            usable = min(usable, math.ceil(int(limit[0]) / int(limit[1])))
    return usable


def processors_for(worker: int, workers: int, available: Sequence[Core]) -> list[int]:
    """Where one of a host's workers may run: the NUMA nodes that its share of the cores lies on.

    Its memory is then local, while within a node the kernel stays free to move a thread off a busy core.
    """
    first, last = len(available) * worker // workers, (len(available) * (worker + 1) - 1) // workers
    nodes = {core.numa_node for core in available[first : last + 1]}
    return [cpu for core in available if core.numa_node in nodes for cpu in core.cpus]


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroups and their ancestors, of version 1 and 2."""
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / level for level in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
