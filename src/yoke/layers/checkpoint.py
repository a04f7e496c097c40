"""Reads slices of a checkpoint's tensors, and remembers which it has read."""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import Tensor

from yoke.errors import CheckpointError, StartError
from yoke.hub import weight_files
from yoke.shard import Span

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
# Activations and the KV cache keep their precision, so what would quantize them is not needed.
_ACTIVATION_SCALES = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point")),
    *(".kv_scale", ".prob_scale", ".input_scale_ub", ".act_scale", "activation_scale"),
)
_SHIFT = 8


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # the file's name for one that nothing reads
    open: Callable[[], Tensor]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._entries: dict[str, Entry] = {}
        for path in weight_files(folder):
            self._entries |= _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickled(path)
        self.unread = set(self._entries)
        self.ignore(*_ACTIVATION_SCALES)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise CheckpointError(f"The checkpoint lacks the tensor {name}.")
        return self._entries[name]

    def quantized(self, module: str) -> bool:
        """Whether a module is stored as codes."""
        weight = self._entries.get(f"{module}.weight") or self._entries.get(module)
        if weight:
            return weight.dtype in (torch.int8, torch.float8_e4m3fn)
        return f"{module}.qweight" in self or f"{module}.weight_packed" in self

    def read(
        self, name: str, shape: tuple[int, ...], *spans: Span, dtypes: Sequence[torch.dtype] = FLOATS
    ) -> Tensor:
        """The `spans` of a tensor's leading dimensions, as a view of the mapped file.

        The file is mapped anew for each tensor, so its pages leave this process with the view.
        """
        entry = self.entry(name)
        self.unread.discard(name)
        if entry.dtype not in dtypes:
            raise StartError(
                f"{name} is stored as {entry.dtype}, which is not supported.", "model-unsupported"
            )
        if entry.shape != shape:
            raise CheckpointError(
                f"{name} has the shape {list(entry.shape)}, but config.json implies {list(shape)}."
            )
        return _cut(entry.open(), spans)

    def ignore(self, *endings: str) -> None:
        """Excuse tensors that hold no weights, such as the masks that old checkpoints carry."""
        self.unread = {name for name in self.unread if not name.endswith(endings)}

    def ignore_under(self, *prefixes: str) -> None:
        """Excuse a part of the model that is left out."""
        self.unread = {name for name in self.unread if not name.startswith(prefixes)}


class DummyCheckpoint(Checkpoint):
    """Random weights that depend only on a tensor's name, so every plan and back end gets the same model."""

    def __init__(self) -> None:
        self._entries, self.unread = {}, set()

    def read(
        self, name: str, shape: tuple[int, ...], *spans: Span, dtypes: Sequence[torch.dtype] = FLOATS
    ) -> Tensor:
        normal, columns = partial(torch.randn, generator=seeded(name)), math.prod(shape[1:])
        if len(shape) == 1:
            tensor = (0.1 * normal(shape) + name.endswith(".weight")).bfloat16()
        else:
            rows = shifted_rows(lambda count: (normal(count) / columns**0.5).bfloat16(), shape[0], columns)
            tensor = rows.view(shape)
        return _cut(tensor, spans)


def seeded(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def shifted_rows(draw: Callable[[int], Tensor], rows: int, columns: int) -> Tensor:
    """Rows that are views of one random sequence, as drawing billions of numbers would take minutes."""
    return draw(rows * _SHIFT + columns).as_strided((rows, columns), (_SHIFT, 1))


def _cut(tensor: Tensor, spans: Sequence[Span]) -> Tensor:
    return tensor[tuple(slice(span.start, span.stop) for span in spans)]


def _list_safetensors(path: Path) -> dict[str, Entry]:
    """The library checks the file. It would parse the header again for each mapping, and the header
    of a quantized mixture of experts lists tens of thousands of tensors.
    """
    with _reading(path), safetensors.safe_open(path, "pt"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    entries = {}
    for name, item in header.items():
        shape, dtype = tuple(item["shape"]), _DTYPES.get(item["dtype"], item["dtype"])
        entries[name] = Entry(
            shape, dtype, partial(_map, path, Span(*item["data_offsets"]).plus(data), shape, dtype)
        )
    return entries


def _map(path: Path, span: Span, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with _reading(path):
        octets = torch.from_file(str(path), shared=False, size=span.stop, dtype=torch.uint8)[span.start :]
    aligned = octets.clone() if span.start % dtype.itemsize else octets  # the first writers aligned nothing
    return aligned.view(dtype).view(shape)


def _list_pickled(path: Path) -> dict[str, Entry]:
    def load() -> dict[str, Tensor]:
        with _reading(path):
            tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return tensors

    def tensor(name: str) -> Tensor:
        return load()[name].detach()

    tensors = load()
    if not isinstance(tensors, dict) or not all(map(_is_weight, tensors, tensors.values())):
        raise CheckpointError(f"{path} must hold only dense tensors, by their names.")
    return {
        name: Entry(tuple(each.shape), each.dtype, partial(tensor, name)) for name, each in tensors.items()
    }


def _is_weight(name: object, value: object) -> bool:
    return (
        isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle raises errors of nearly any type
        raise CheckpointError.unreadable(path, error) from None
