"""Joins slices of projections into one of the weights that back ends take."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yoke.backends.weights import Quantized, Weight
from yoke.layers.formats.columns import Columns, arrange
from yoke.layers.formats.stored import CODES, Block, Stored
from yoke.quantization import Kind
from yoke.shard import Span

Part = Stored | Tensor  # a tensor is a slice of a plain weight

_STAGED = 1 << 21  # weights decoded at a time, which bounds the memory that loading needs


class Form(NamedTuple):
    """What the experts of a layer must agree in."""

    kind: Kind
    group: int
    width: int
    has_zeros: bool
    has_order: bool


def form_of(parts: Sequence[Part]) -> Form | None:
    """None if only floats can hold all the parts, or if they hold them in fewer bytes."""
    stored = [part for part in parts if isinstance(part, Stored)]
    kind = _widest({part.kind for part in stored})
    if len(stored) < len(parts) or kind is None:
        return None
    columns, has_zeros = _columns(stored), any(part.has_zeros for part in stored)
    row_bytes = columns.width / (1 + (kind == "int4")) + 8 * len(columns.leaders)  # a scale and a zero
    if row_bytes > 2 * len(stored[0].groups):
        return None
    return Form(kind, columns.group, columns.width, has_zeros, columns.order is not None)


def common_form(forms: Sequence[Form | None]) -> Form | None:
    """One that can stand for each of `forms`."""
    known = [form for form in forms if form]
    kind = _widest({form.kind for form in known})
    if len(known) < len(forms) or kind is None or len({(form.group, form.width) for form in known}) > 1:
        return None
    return known[0]._replace(
        kind=kind,
        has_zeros=any(form.has_zeros for form in known),
        has_order=any(form.has_order for form in known),
    )


def join(parts: Sequence[Part], form: Form | None) -> Weight:
    """The parts' outputs, one after another."""
    if form is None:
        floats = [part if isinstance(part, Tensor) else _floats(part) for part in parts]
        return floats[0] if len(floats) == 1 else torch.cat(floats)
    stored = [part for part in parts if isinstance(part, Stored)]
    columns, outputs = _columns(stored), sum(len(part.source.held_outputs) for part in stored)
    codes = torch.empty(outputs, form.width, dtype=CODES[form.kind])
    scales = torch.empty(outputs, len(columns.leaders))
    zeros = torch.zeros_like(scales) if form.has_zeros else None
    order = torch.arange(form.width) if form.has_order and columns.order is None else columns.order
    for rows, part, block in _blocks(stored):
        # Padding repeats the last input's code, and multiplies zero.
        octets = block.codes.view(torch.uint8)
        codes.view(torch.uint8)[rows] = octets if order is None else octets[:, order]
        groups = part.groups[columns.leaders]
        scales[rows] = block.scales.float()[:, groups]
        if zeros is not None and block.zeros is not None:
            zeros[rows] = block.zeros[:, groups]
    return Quantized(form.kind, codes, scales, form.group, zeros, order)


def _widest(kinds: set[Kind]) -> Kind | None:
    """Codes from 0 to 15 are int8 codes too."""
    if kinds == {"int4", "int8"}:
        return "int8"
    return next(iter(kinds)) if len(kinds) == 1 else None


def _columns(parts: Sequence[Stored]) -> Columns:
    return arrange([part.groups for part in parts])


def _blocks(parts: Sequence[Stored]) -> Iterator[tuple[slice, Stored, Block]]:
    """A few outputs at a time, with their place among those of all the parts."""
    done = 0
    for part in parts:
        held, step = part.source.held_outputs, max(1, _STAGED // len(part.groups))
        for start in range(held.start, held.stop, step):
            rows = Span(start, min(start + step, held.stop))
            yield slice(done, done + len(rows)), part, part.block(rows)
            done += len(rows)


def _floats(part: Stored) -> Tensor:
    weight = torch.empty(len(part.source.held_outputs), len(part.groups))
    for rows, _, (codes, scales, zeros) in _blocks([part]):
        values = codes.float() - (0 if zeros is None else zeros[:, part.groups])
        weight[rows] = values * scales.float()[:, part.groups]
    return weight
