"""Reads slices of a checkpoint's tensors, and remembers which it has read."""

import pickle
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch

from yoke.errors import CheckpointError, StartError
from yoke.hub import weight_files
from yoke.shard import Span

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            with _open(path) as tensors:
                self._files |= dict.fromkeys(tensors, path)
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], *spans: Span) -> torch.Tensor:
        """The `spans` of a tensor's leading dimensions, as a view of the mapped file.

        The file is mapped anew for each tensor, so its pages leave this process with the view.
        """
        if name not in self._files:
            raise CheckpointError(f"The checkpoint lacks the tensor {name}.")
        self.unread.discard(name)
        with _open(self._files[name]) as tensors:
            tensor: torch.Tensor = tensors[name]()
        if tensor.shape != shape:
            raise CheckpointError(
                f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}."
            )
        if tensor.dtype not in _FLOATS:
            raise StartError(
                f"{name} is stored as {tensor.dtype}, which is not supported.", "model-unsupported"
            )
        return _cut(tensor, spans)

    def ignore(self, *endings: str) -> None:
        """Excuse tensors that hold no weights, such as the masks that old checkpoints carry."""
        self.unread = {name for name in self.unread if not name.endswith(endings)}


class DummyCheckpoint(Checkpoint):
    """Random weights that depend only on a tensor's name, so every plan and back end gets the same model."""

    _SHIFT = 8

    def __init__(self) -> None:
        self._files, self.unread = {}, set()

    def read(self, name: str, shape: tuple[int, ...], *spans: Span) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if len(shape) == 1:
            tensor = (0.1 * torch.randn(shape, generator=generator) + name.endswith(".weight")).bfloat16()
        else:
            # Rows are shifted views of one sequence, as drawing billions of numbers would take minutes.
            rows, columns = shape
            numbers = torch.randn(rows * self._SHIFT + columns, generator=generator) / columns**0.5
            tensor = numbers.bfloat16().as_strided(shape, (self._SHIFT, 1))
        return _cut(tensor, spans)


def _cut(tensor: torch.Tensor, spans: Sequence[Span]) -> torch.Tensor:
    return tensor[tuple(slice(span.start, span.stop) for span in spans)]


@contextmanager
def _open(path: Path) -> Iterator[dict[str, Any]]:
    """For each tensor of a file, a function that maps it."""
    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                yield {name: lambda name=name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            yield {name: tensor.detach for name, tensor in tensors.items()}
    except (OSError, RuntimeError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        raise CheckpointError.unreadable(path, error) from None
