"""Gets a worker's GPU ready, and checks what commonly keeps one from working."""

import importlib.util
import os
from collections.abc import Collection
from pathlib import Path

import psutil
import pynvml
import torch

from yoke.doctor.diagnosis import root_cause
from yoke.doctor.interfaces import interface_of
from yoke.doctor.toolchain import c_compiler, has_python_headers
from yoke.errors import StartError
from yoke.protocol import Station
from yoke.workarounds import OWN_CARD, WORKAROUNDS


def start_card(station: Station, workarounds: Collection[str]) -> int:
    """Returns the card's index. Nothing has touched CUDA or NCCL yet, so both will read these settings."""
    assert station.card is not None
    uuid = station.cards[station.card]
    if not uuid:
        return 0
    visible = [uuid] if OWN_CARD in workarounds else station.cards
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
    for name in workarounds:
        for variable, value in WORKAROUNDS[name].variables.items():
            os.environ.setdefault(variable, value)
    if interface := interface_of(station.address):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")

    _check_torch()
    _check_triton()
    index = visible.index(uuid)
    try:
        torch.cuda.init()
        torch.cuda.set_device(index)
    except RuntimeError as error:
        cause = root_cause(f"RuntimeError: {error}") or (
            "wsl-multi-gpu-init" if len(station.cards) > 1 else "worker-crashed"
        )
        raise StartError(f"CUDA cannot start on the card {uuid}: {error}", cause) from None
    return index


def check_one_nccl() -> None:
    """Two builds in a process each take the other's calls, and fail in ways that hide the reason."""
    paths = {mapping.path for mapping in psutil.Process().memory_maps()}
    if len(copies := sorted(path for path in paths if Path(path).name.startswith("libnccl.so"))) > 1:
        raise StartError(f"Two copies of NCCL are loaded: {' and '.join(copies)}.", "library-mismatch")


def _check_torch() -> None:
    pynvml.nvmlInit()
    major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
    pynvml.nvmlShutdown()
    if torch.version.cuda is None:
        raise StartError(
            f"There is a GPU, but torch {torch.__version__} is built without CUDA. "
            "Run `pip install --force-reinstall torch`. "
            f"The driver takes builds up to CUDA {major}.{minor}.",
            "torch-without-cuda",
        )
    if int(torch.version.cuda.partition(".")[0]) > major:
        raise StartError(
            f"torch is built for CUDA {torch.version.cuda}, but the driver goes only up to {major}.{minor}. "
            f"Upgrade the driver, or run `uv pip install --reinstall torch --torch-backend auto`.",
            "driver-too-old",
        )


def _check_triton() -> None:
    needs = {
        "Triton": importlib.util.find_spec("triton"),
        "a C compiler": c_compiler(),
        "Python.h": has_python_headers(),
    }
    if missing := [name for name, found in needs.items() if not found]:
        raise StartError(f"The GPU's kernels need {' and '.join(missing)}.", "triton-unusable")
