"""Finds the GPUs through NVML. CUDA itself is touched only in child processes."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
import pynvml

from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.resources import free_memory

_PROBE_SECONDS = 40
_CAUSES = {
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "driver-library-mismatch",
    pynvml.NVML_ERROR_GPU_IS_LOST: "gpu-hardware-fault",
    pynvml.NVML_ERROR_UNKNOWN: "gpu-hardware-fault",
}


class Card(msgspec.Struct, frozen=True):
    name: str
    uuid: str  # empty for Triton's interpreter, which stands in for a card in tests
    free: int
    total: int


def usable_cards(config: EngineConfig) -> list[Card]:
    """Empty if the engine is to run on the CPU. A GPU that is there but out of reach is an error."""
    if config.device == "cpu" or (config.float32 and config.device == "auto"):
        return []
    if config.float32:
        raise StartError("--dtype float32 runs only on the CPU. Leave out --device cuda.")
    cards = _visible_cards()
    if cards or config.device == "auto":
        return cards
    if os.environ.get("TRITON_INTERPRET") == "1":
        return [Card("Triton's interpreter", "", free_memory(), 0)]
    raise StartError("--device cuda was asked for, but no GPU is visible.", "no-gpu-visible")


def _visible_cards() -> list[Card]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and chosen.strip() in ("", "-1", "NoDevFiles"):
        return []
    try:
        pynvml.nvmlInit()
        try:
            entries = map(str, range(pynvml.nvmlDeviceGetCount())) if chosen is None else chosen.split(",")
            cards = [_card(entry.strip()) for entry in entries]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if absent and not any(Path("/dev").glob("nvidia[0-9]*")):
            return []
        cause = _CAUSES.get(error.value, "no-gpu-visible")
        raise StartError(f"This host has a GPU, but its driver answers: {error}.", cause) from None
    return cards


def _card(entry: str) -> Card:
    """By an entry of CUDA_VISIBLE_DEVICES: a number as `nvidia-smi` shows it, or a UUID or its start."""
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    if entry.startswith("MIG-"):
        handle = pynvml.nvmlDeviceGetHandleByUUID(entry)
    elif entry.isdigit() and int(entry) < pynvml.nvmlDeviceGetCount():
        handle = pynvml.nvmlDeviceGetHandleByIndex(int(entry))  # asking for no other, which may be dead
    else:
        handle = next(
            (each for each in handles if entry and pynvml.nvmlDeviceGetUUID(each).startswith(entry)), None
        )
    if handle is None:
        raise StartError(f"CUDA_VISIBLE_DEVICES names {entry!r}, which is no card here.", "too-few-gpus")
    if not entry.startswith("MIG-"):
        handle = _first_slice(handle)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        free, total = memory.free, memory.total
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        free = total = free_memory()  # the card has no memory of its own, and uses the host's
    return Card(pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle), free, total)


def _first_slice(handle: object) -> object:
    """Of a card that MIG has divided, CUDA uses the first slice that this process may see."""
    with contextlib.suppress(pynvml.NVMLError_NotSupported):
        if pynvml.nvmlDeviceGetMigMode(handle)[0]:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
                    return pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
    return handle


async def find_spoiler(cards: Sequence[Card]) -> str:
    """After CUDA failed to start on all of `cards`: tries each alone, then the others without it."""
    alone = await asyncio.gather(*(_starts([card]) for card in cards))
    if not all(alone):
        return f"CUDA does not start on {_names(cards, [not works for works in alone])}, even alone."
    without = await asyncio.gather(*(_starts([other for other in cards if other != card]) for card in cards))
    if not any(without) or all(without):
        return "CUDA starts on each card alone, but not on so many together."
    return f"CUDA starts on each card alone, and on the set without {_names(cards, without)}."


def _names(cards: Sequence[Card], picked: Sequence[bool]) -> str:
    return " or ".join(f"{card.name} ({card.uuid})" for card, pick in zip(cards, picked, strict=True) if pick)


async def _starts(cards: Sequence[Card]) -> bool:
    probe = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", "import torch; torch.cuda.init()"),
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(card.uuid for card in cards)},
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        return await asyncio.wait_for(probe.wait(), _PROBE_SECONDS) == 0
    except TimeoutError:
        return False
    finally:
        if probe.returncode is None:
            probe.kill()
