"""What a bug report needs to say of the host. It needs neither torch nor CUDA, which may be broken."""

import importlib.metadata
import os
import platform
import re
import resource
import shutil
import socket
import subprocess
from pathlib import Path

import psutil

from yoke.doctor.toolchain import c_compiler, has_python_headers
from yoke.doctor.variables import shown_variables
from yoke.resources import cores, free_memory, usable_cores
from yoke.version import __version__

_PACKAGES = re.compile(
    r"torch|triton|numba|llvmlite|numpy|transformers|tokenizers|safetensors|huggingface.hub|ray|msgspec"
    r"|starlette|uvicorn|llguidance|nvidia.(nccl|cuda.runtime|cublas|ml.py).*",
    re.IGNORECASE,
)
_INSTRUCTIONS = re.compile(r"avx2|fma|avx_vnni|avx512(f|_bf16|_vnni)|amx_\w+|asimd(dp)?|bf16|i8mm|sve2?")
_LIMITS = {
    "Open files": resource.RLIMIT_NOFILE,
    "Locked memory (bytes)": resource.RLIMIT_MEMLOCK,
    "Address space (bytes)": resource.RLIMIT_AS,
    "Processes": resource.RLIMIT_NPROC,
}
_CARD_FIELDS = "index,name,driver_version,compute_cap,memory.total,memory.used,pci.bus_id,compute_mode"
_SMI_SECONDS = 10  # a card that has dropped off the bus can hang nvidia-smi


def describe_environment() -> dict[str, dict[str, str]]:
    """Facts by name, in sections by title."""
    return {
        "Versions": _versions(),
        "System": _system(),
        "CPU": _processor(),
        "Memory": _memory(),
        "Limits": {name: _limit(kind) for name, kind in _LIMITS.items()},
        "GPUs": _cards(),
        "Network": _network(),
        "Environment variables": shown_variables(os.environ),
    }


def _versions() -> dict[str, str]:
    installed = {entry.name or "": entry.version for entry in importlib.metadata.distributions()}
    relevant = {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    return {"yoke": __version__, "Python": platform.python_version(), **relevant}


def _system() -> dict[str, str]:
    release = re.search(r'^PRETTY_NAME="?([^"\n]+)', _read("/etc/os-release"), re.MULTILINE)
    return {
        "OS": release[1] if release else platform.system(),
        "Kernel": f"{platform.release()} {platform.machine()}",
        "C library": " ".join(platform.libc_ver()),
        "WSL": _yes_no("microsoft" in platform.release().lower()),
        "Container": _yes_no(
            any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))
            or "KUBERNETES_SERVICE_HOST" in os.environ
        ),
        "C compiler": c_compiler() or "none",
        "Python.h": _yes_no(has_python_headers()),
    }


def _processor() -> dict[str, str]:
    facts = dict(re.findall(r"^(model name|flags|Features)\s*: (.*)", _read("/proc/cpuinfo"), re.MULTILINE))
    flags = (facts.get("flags") or facts.get("Features", "")).split()
    allowed = cores()
    return {
        "Model": facts.get("model name", platform.machine()),
        "Cores": f"{usable_cores()} usable, of {psutil.cpu_count(logical=False)}",
        "NUMA nodes": str(len({core.numa_node for core in allowed})),
        "Instructions": " ".join(filter(_INSTRUCTIONS.fullmatch, flags)),
    }


def _memory() -> dict[str, str]:
    shared = "absent"
    if os.path.isdir("/dev/shm"):
        usage = shutil.disk_usage("/dev/shm")
        shared = _free_of(usage.free, usage.total)
    swap = psutil.swap_memory()
    return {
        "RAM": _free_of(free_memory(), psutil.virtual_memory().total),
        "Swap": _free_of(swap.free, swap.total),
        "/dev/shm": shared,
        "Huge pages": _read("/sys/kernel/mm/transparent_hugepage/enabled").strip() or "absent",
    }


def _limit(kind: int) -> str:
    soft, hard = ("unlimited" if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(kind))
    return f"{soft}, at most {hard}"


def _cards() -> dict[str, str]:
    if not shutil.which("nvidia-smi"):
        return {"Cards": "nvidia-smi is not installed"}
    # Its default table is avoided, because that lists other people's processes.
    return {"Cards": _smi(f"--query-gpu={_CARD_FIELDS}", "--format=csv"), "Topology": _smi("topo", "-m")}


def _smi(*arguments: str) -> str:
    try:
        result = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, timeout=_SMI_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"nvidia-smi did not answer in {_SMI_SECONDS} s"
    text = (result.stdout + result.stderr).partition("Legend:")[0]
    return re.sub(r"\x1b\[\d*m", "", text).expandtabs().rstrip()


def _network() -> dict[str, str]:
    """Names without addresses, which people may not want to publish."""
    addresses = psutil.net_if_addrs()
    interfaces = [
        f"{name} (MTU {state.mtu})"
        for name, state in sorted(psutil.net_if_stats().items())
        if state.isup and any(address.family != socket.AF_PACKET for address in addresses.get(name, ()))
    ]
    adapters = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
    return {"Interfaces": ", ".join(interfaces) or "none", "RDMA adapters": ", ".join(adapters) or "none"}


def _free_of(free: int, total: int) -> str:
    return f"{free >> 20:,} MiB free, of {total >> 20:,}"


def _yes_no(fact: bool) -> str:
    return "yes" if fact else "no"


def _read(path: str) -> str:
    return Path(path).read_text() if os.path.exists(path) else ""
