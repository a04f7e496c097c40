"""How the matrices that Triton multiplies lie on the card, and how a kernel reads them.

A row is cut into steps, and a step into planes of `depth` columns. A word of 16 bits holds one column of
every plane, so a shift and a mask turn a tile of words into a plane, with no exchange between threads.

    words    [matrices, steps, height, depth]   the rows of one step lie together, as a program reads them
    factors  [matrices, groups, height]         a scale and a zero, each in the 16-bit type of the activations

Rows are padded to `height`, and columns to whole steps, so that no load of a weight needs a mask.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from yoke.backends.weights import GROUP_STEP, Quantized, Weight

HEIGHT_UNIT = 128  # a multiple of the outputs of any program
_PLANES = {"dense": 1, "int8": 2, "fp8": 2, "int4": 4}
_PACKED_ROWS = 8192  # at a time, which bounds the copies that packing makes on the card
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Packed:
    """A stack of matrices of one shape and format: a layer's experts, or a single quantized matrix."""

    def __init__(self, like: Weight, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.outputs, self.inputs = like.shape
        self.dtype = dtype
        if isinstance(like, Quantized):
            self.kind: str = like.kind
            self.columns, group = like.codes.shape[1], like.group
        else:
            self.kind, self.columns, group = "dense", self.inputs, self.inputs
        self.planes = _PLANES[self.kind]
        self.depth = min(64, 128 // self.planes)
        if group < self.columns:
            self.depth = math.gcd(self.depth, group)  # a plane lies within one group
        step = self.planes * self.depth
        self.steps = math.ceil(self.columns / step)
        self.group = group if group < self.columns else self.steps * step
        self.height = math.ceil(self.outputs / HEIGHT_UNIT) * HEIGHT_UNIT
        self.groups = 1 if self.kind == "dense" else math.ceil(self.steps * step / self.group)
        shape = (count, self.steps, self.height, self.depth)
        self.words = torch.zeros(shape, dtype=dtype if self.kind == "dense" else torch.int16, device=device)
        self.factors = torch.zeros(count, self.groups, self.height, dtype=torch.int32, device=device)
        self.order: Tensor | None = None  # [matrices, columns], as in `Quantized`
        if isinstance(like, Quantized) and like.order is not None:
            self.columns = math.ceil(self.columns / GROUP_STEP) * GROUP_STEP  # so that reordered rows align
            self.order = self.factors.new_full((count, self.columns), -1)

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int, int]:
        """What a kernel needs to find a weight."""
        return self.words, self.factors, self.height, self.group

    @property
    def constants(self) -> dict[str, Any]:
        return {"KIND": self.kind, "PLANES": self.planes, "DEPTH": self.depth}

    def put(self, index: int, weight: Weight) -> None:
        for start in range(0, self.outputs, _PACKED_ROWS):
            rows = slice(start, min(start + _PACKED_ROWS, self.outputs))
            if isinstance(weight, Quantized):
                self.words[index, :, rows] = self._interleave(self._cut(weight.codes[rows].view(torch.uint8)))
                self.factors[index, : weight.scales.shape[1], rows] = self._pair(weight, rows).T
            else:
                self.words[index, :, rows] = self._cut(weight[rows])[:, :, 0]
        if self.order is not None:
            assert isinstance(weight, Quantized) and weight.order is not None
            self.order[index, : len(weight.order)].copy_(weight.order)

    def _cut(self, rows: Tensor) -> Tensor:
        """[steps, rows, planes, depth], on the card."""
        padding = self.steps * self.planes * self.depth - rows.shape[1]
        padded = functional.pad(rows.to(self.words.device), (0, padding))
        return padded.reshape(len(rows), self.steps, self.planes, self.depth).transpose(0, 1)

    def _interleave(self, codes: Tensor) -> Tensor:
        if self.kind == "int4":
            codes = codes[:, :, 0::2] | codes[:, :, 1::2] << 4
        return codes.transpose(2, 3).contiguous().view(torch.int16)[..., 0]

    def _pair(self, weight: Quantized, rows: slice) -> Tensor:
        """Each takes up the constant by which `read_plane`'s bits differ from the code."""
        scales = weight.scales[rows]
        zeros = torch.zeros_like(scales) if weight.zeros is None else weight.zeros[rows]
        if self.kind == "fp8":
            scales = scales * (2.0**120 if self.dtype == torch.bfloat16 else 2.0**8)
        elif self.kind == "int4":
            zeros = zeros + 1 / torch.finfo(self.dtype).eps
        return torch.stack([scales, zeros], 2).to(self.dtype).contiguous().view(torch.int32)[..., 0]


@triton.jit
def read_plane(
    words: tl.tensor, plane: tl.constexpr, factor: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Its weights. A card converts integers more slowly than it reads them, so floats are made of bits."""
    if KIND == "dense":
        weights = words
    else:
        unit: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400  # its last bit is worth one
        scale, zero = _real(factor, DTYPE), _real(factor >> 16, DTYPE)
        if KIND == "int4":
            values = _real(_field(words, 4 * plane, 0xF, unit), DTYPE) - zero
        elif KIND == "int8":  # bfloat16 has room for seven bits, so the sign goes by itself
            low, sign = _field(words, 8 * plane, 0x7F, unit), _field(words, 8 * plane, 0x80, unit)
            values = _real(low, DTYPE) - _real(sign, DTYPE) - zero
        else:  # exponent and fraction move as one, which keeps subnormals right
            gap: tl.constexpr = 4 if tl.bfloat16 == DTYPE else 7
            sign = _field(words, 8 * plane - 8, -0x8000, 0)
            values = _real(_field(words, 8 * plane - gap, 0x7F << gap, sign), DTYPE)
        weights = values * scale
    return weights


@triton.jit
def _field(words: tl.tensor, shift: tl.constexpr, mask: tl.constexpr, fill: tl.tensor) -> tl.tensor:
    """(words >> shift) & mask | fill. A negative shift goes left. `mask` hides the bits that come in."""
    masks, fills = tl.full(words.shape, mask, tl.int16), tl.full(words.shape, 0, tl.int16) | fill
    if _INTERPRETED:
        field = (words >> shift if shift >= 0 else words << -shift) & masks | fills
    else:
        # Two words at a time, in two instructions. The compiler's own code takes five.
        field = tl.inline_asm_elementwise(
            "{ .reg .b32 t; shf.r.wrap.b32 t, $1, $1, $2; lop3.b32 $0, t, $3, $4, 0xEA; }",
            "=r,r,r,r,r",
            [words, tl.full(words.shape, shift, tl.int16), masks, fills],
            dtype=tl.int16,
            is_pure=True,
            pack=2,
        )
    return field


@triton.jit
def _real(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int16).to(DTYPE, bitcast=True)
