"""The memory and cores that this process may really use, in a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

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


def cores() -> list[list[int]]:
    """The physical cores in reach, each as its logical processors, node by node."""
    found: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}")
        node = "".join(path.name for path in folder.glob("node*"))
        siblings = "".join(_words(folder / "topology/thread_siblings_list")) or str(cpu)
        found.setdefault((node, siblings), []).append(cpu)
    return [found[key] for key in sorted(found, key=lambda key: key[0])]


def core_quota() -> float:
    """How many cores' worth of time the cgroups allow."""
    quota = math.inf
    for group in _groups("cpu"):
        limit = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(
            group / "cpu.cfs_period_us"
        )
        if limit and limit[0].isdigit():
            quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroups and their ancestors, of version 1 and 2."""
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / level for level in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
