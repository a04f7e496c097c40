"""What every container gives, and the unpacking that they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from yoke.errors import CheckpointError
from yoke.layers.checkpoint import FLOATS, Checkpoint
from yoke.quantization import Scheme
from yoke.shard import Span

CODES = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
WORDS = (torch.int32,)
SCALES = (*FLOATS, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Source:
    """A projection in a checkpoint, and the part of it that is wanted."""

    checkpoint: Checkpoint
    name: str
    outputs: int
    inputs: int
    held_outputs: Span
    held_inputs: Span
    transposed: bool = False  # a plain weight is stored as [inputs, outputs]
    slab: tuple[int, int] | None = None  # as in `Projection`

    def path(self, suffix: str) -> str:
        """A slab's weight has the bare name, and so its weight_scale is `name`_scale."""
        return self.name + suffix.removeprefix("weight") if self.slab else f"{self.name}.{suffix}"

    def has(self, suffix: str) -> bool:
        return self.path(suffix) in self.checkpoint

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self.checkpoint.entry(self.path(suffix)).shape[bool(self.slab) :]

    def read(self, suffix: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor:
        """A mapping of the whole tensor. Only the parts that are used are fetched."""
        if self.slab:
            index, count = self.slab
            return self.checkpoint.read(self.path(suffix), (count, *shape), dtypes=dtypes)[index]
        return self.checkpoint.read(self.path(suffix), shape, dtypes=dtypes)

    def floats(self) -> Tensor:
        """A plain weight, [outputs, inputs]."""
        if self.transposed:
            return self.read("weight", (self.inputs, self.outputs)).T
        return self.read("weight", (self.outputs, self.inputs))


class Block(NamedTuple):
    """Some outputs of a projection, in the terms of `Quantized`."""

    codes: Tensor  # [rows, held inputs]
    scales: Tensor  # [rows, all the groups], of any type
    zeros: Tensor | None


class Stored(ABC):
    """A quantized projection. Opening one checks its tensors, and decodes nothing."""

    def __init__(self, source: Source, scheme: Scheme) -> None:
        self.source, self.scheme, self.kind = source, scheme, scheme.kind
        # Codes of 4 bits are unsigned, so even symmetric ones have a zero, of 8.
        self.has_zeros = self.kind == "int4" or not scheme.symmetric
        self._bits = 4 if self.kind == "int4" else 8
        self._group = scheme.group or source.inputs
        self._group_count = -(-source.inputs // self._group)
        self._held = cut(source.held_inputs)
        self.groups = torch.arange(self._held.start, self._held.stop) // self._group  # of each held input
        self._open()

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def block(self, rows: Span) -> Block:
        """`rows` counts among all the outputs."""

    def _words(self, count: int) -> int:
        return -(-count * self._bits // 32)

    def _unpack(self, words: Tensor, span: Span, dim: int = 1) -> Tensor:
        """Those in `span` of the codes that a matrix of words packs along `dim`, the low bits first.

        They come as the second dimension. Unsigned bytes are lowered by 128, zeros and codes alike.
        """
        each = 32 // self._bits
        first = span.start // each
        octets = as_bytes(words.movedim(dim, 1)[:, first : self._words(span.stop)])
        codes = nibbles(octets) if self._bits == 4 else (octets ^ 0x80).view(torch.int8)
        return codes[:, cut(span.plus(-first * each))]

    def _read_groups(self, suffix: str) -> None:
        """Act-order's table of each input's group."""
        source = self.source
        if not source.has(suffix) and not (self.scheme.act_order and self._group_count > 1):
            return
        groups = source.read(suffix, (source.inputs,), (torch.int32, torch.int64))
        least, most = map(int, groups.aminmax())
        if most == -1 and not self.scheme.act_order:  # the table was never filled
            return
        if least < 0 or most >= self._group_count:
            raise CheckpointError(
                f"{source.name}.{suffix} has values from {least} to {most}, "
                f"but the groups are 0 to {self._group_count - 1}."
            )
        self.groups = groups[self._held].long()

    def _read_grid(self, suffix: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """[blocks of outputs, groups]. Without groups it may be stored flat, or as one number for all."""
        source = self.source
        grid = (-(-source.outputs // self.scheme.block_rows), self._group_count)
        stored = source.shape(suffix)
        if self.scheme.group is None and stored in ((), (1,), (1, 1), (source.outputs,)):
            return source.read(suffix, stored, dtypes).reshape(-1, 1).expand(grid)
        return source.read(suffix, grid, dtypes)

    def _of_rows(self, grid: Tensor, rows: Span) -> Tensor:
        return grid[torch.arange(rows.start, rows.stop) // self.scheme.block_rows]


def cut(span: Span) -> slice:
    return slice(span.start, span.stop)


def as_bytes(words: Tensor) -> Tensor:
    """[rows, 4 * words]. Checkpoints are little-endian, like every processor that Yoke runs on."""
    # `contiguous` would leave a dimension of one word its stride, and bytes cannot be viewed with that.
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def nibbles(octets: Tensor) -> Tensor:
    """[rows, 2 * bytes], the low half of each byte first."""
    wide = octets.to(torch.int16)
    return wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)
