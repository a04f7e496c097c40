"""Kernels that treat each token alone: the embedding, norms and activations. They compute in float32.

Options are arguments, not constants, so that each kernel compiles once for a model. An option is 0 or 1,
and scales the bound of a mask.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from yoke.backends.cuda.inputs import TOKEN_FIELDS
from yoke.backends.cuda.packing import Packed, read_plane
from yoke.model_config import Activation

_COLUMNS = tl.constexpr(1024)  # of one program
_NORM_COLUMNS = tl.constexpr(4096)  # at a time


def embed(table: Tensor | Packed, first_token: int, scale: float, tokens: Tensor, drawn: Tensor) -> Tensor:
    """Zeros for the tokens that `table` lacks. `drawn` has each row's last token."""
    arguments: tuple[object, ...]
    if isinstance(table, Packed):
        held, width, columns = table.outputs, table.inputs, table.columns
        arguments, constants = (*table.arguments, table.order), table.constants
    else:
        held, width = table.shape
        arguments, constants, columns = (
            (table, None, None, None, None),
            {"KIND": "dense", "PLANES": 1, "DEPTH": 0},
            width,
        )
    out = torch.empty(len(tokens), width, dtype=table.dtype, device=tokens.device)
    _embed[len(tokens), math.ceil(columns / _COLUMNS.value)](
        tokens, drawn, out, first_token, held, width, columns, float(scale), *arguments, **constants
    )
    return out


def add_and_norm(x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Add to `x` in place, and return its layer norm if there is a bias, or else its RMS norm."""
    out = x.new_empty(x.shape)
    _add_and_norm[(len(x),)](
        *(x, x if addend is None else addend, int(addend is not None)),
        *(weight, weight if bias is None else bias, int(bias is not None)),
        *(out, x.shape[1], eps),
        num_warps=8,
    )
    return out


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    width = x.shape[1] // (1 + gated)
    out = x.new_empty(len(x), width)
    if width:
        _activate[len(x), math.ceil(width / _COLUMNS.value)](
            x, out, width, int(gated), int(activation == "gelu_tanh")
        )
    return out


@triton.jit
def resolve(token: tl.tensor, drawn: tl.tensor) -> tl.tensor:
    """Put the tokens that were drawn in place of their stand-ins. NOT_FINITE reads as token 0."""
    return tl.where(token < 0, tl.maximum(tl.load(drawn + (-1 - token), token < 0, 0), 0), token)


@triton.jit(do_not_specialize=["first_token", "held"])
def _embed(
    tokens: tl.tensor,
    drawn: tl.tensor,
    out: tl.tensor,
    first_token: tl.tensor,
    held: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    words: tl.tensor,  # a dense table is not packed, and has nothing but these
    factors: tl.tensor,
    height: tl.tensor,
    group: tl.tensor,
    order: tl.tensor,
    KIND: tl.constexpr,
    PLANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    token = resolve(tl.load(tokens + index * TOKEN_FIELDS).to(tl.int64), drawn) - first_token
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    found = column < tl.where((token >= 0) & (token < held), columns, 0)
    if KIND == "dense":
        values = tl.load(words + token * width + column, found, 0.0)
    else:
        step, plane = (column // (PLANES * DEPTH)).to(tl.int64), column // DEPTH % PLANES
        word = tl.load(words + (step * height + token) * DEPTH + column % DEPTH, found, 0)
        factor = tl.load(factors + column // group * height + token, found, 0)
        values = read_plane(
            (word >> plane * (16 // PLANES)).to(tl.int16), 0, factor, KIND, out.dtype.element_ty
        )
    stored = column < columns
    if order is not None:
        column = tl.load(order + column, stored, -1)
        stored = column >= 0
    tl.store(out + index * width + column, (values.to(tl.float32) * scale).to(out.dtype.element_ty), stored)


@triton.jit
def _sum(x: tl.tensor, addend: tl.tensor, adds: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Rounded as it will be stored."""
    total = tl.load(x + column, column < width, 0.0).to(tl.float32)
    total += tl.load(addend + column, column < width * adds, 0.0).to(tl.float32)
    return total.to(x.dtype.element_ty)


@triton.jit(do_not_specialize=["adds", "centered"])
def _add_and_norm(
    x: tl.tensor,
    addend: tl.tensor,
    adds: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    centered: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    sums = tl.full([_NORM_COLUMNS], 0, tl.float32)
    squares = tl.full([_NORM_COLUMNS], 0, tl.float32)
    for base in range(0, width, _NORM_COLUMNS):
        column = base + tl.arange(0, _NORM_COLUMNS)
        values = _sum(x + row, addend + row, adds, column, width).to(tl.float32)
        sums += values
        squares += values * values
    mean = 0.0
    if centered != 0:
        mean = tl.sum(sums, 0) / width
    scale = tl.rsqrt(tl.maximum(tl.sum(squares, 0) / width - mean * mean, 0.0) + eps)
    # The row is in the cache by now. Adding again spares a barrier between a store and its load.
    for base in range(0, width, _NORM_COLUMNS):
        column = base + tl.arange(0, _NORM_COLUMNS)
        held = column < width
        stream = _sum(x + row, addend + row, adds, column, width)
        normed = (stream.to(tl.float32) - mean) * scale * tl.load(weight + column, held, 0.0)
        normed += tl.load(bias + column, column < width * centered, 0.0)
        tl.store(x + row + column, stream, column < width * adds)
        tl.store(out + row + column, normed.to(out.dtype.element_ty), held)


@triton.jit(do_not_specialize=["gated", "gelu"])
def _activate(x: tl.tensor, out: tl.tensor, width: tl.tensor, gated: tl.tensor, gelu: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    held = column < width
    source = x + row * (1 + gated) + column
    gate = tl.load(source, held, 0.0).to(tl.float32)
    value = tl.load(source + width, column < width * gated, 1.0).to(tl.float32)
    # Both are the input times a sigmoid, since (1 + tanh(y)) / 2 is the sigmoid of 2 y.
    logit = tl.where(gelu != 0, 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate), gate)
    tl.store(out + row + column, (gate / (1 + tl.exp(-logit)) * value).to(out.dtype.element_ty), held)
