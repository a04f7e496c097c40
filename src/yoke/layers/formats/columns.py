"""Arranges a shard's inputs in groups of one size, so that each group has one scale for an output.

A shard may begin inside a group, act-order scatters a group's inputs over the shards, and fused
projections may each have groups of their own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yoke.backends.batch import Indices
from yoke.quantization import GROUP_STEP, PADDED_STEP

_GROUP_COST = 16  # what a group's scale and zero cost, in columns
_LONGEST = 1024  # of the padded groups that are tried


class Columns(NamedTuple):
    group: int
    width: int  # with the padding
    order: Tensor | None  # as in `Quantized`
    leaders: Tensor  # an input of each group


def arrange(groupings: Sequence[Tensor]) -> Columns:
    """Each of `groupings` has the group of every input in one projection."""
    # A cell is a set of inputs that no projection divides.
    cells = groupings[0].numpy()
    for groups in groupings[1:]:
        if not torch.equal(groups, groupings[0]):
            cells = np.unique(cells * (int(groups.max()) + 1) + groups.numpy(), return_inverse=True)[1]
    inputs, counts = len(cells), np.unique(cells, return_counts=True)[1]
    size = -(-int(counts.max()) // GROUP_STEP) * GROUP_STEP
    if (counts[:-1] != size).any():
        sizes = range(PADDED_STEP, min(size, _LONGEST) + PADDED_STEP, PADDED_STEP)
        size = min(reversed(sizes), key=lambda size: _cost(counts, size))
    padding = -counts[:-1] % size  # the last group may be short
    if (cells[1:] >= cells[:-1]).all() and not padding.any():
        return Columns(size, inputs, None, torch.arange(0, inputs, size))
    padded = np.insert(cells.argsort(kind="stable"), np.repeat(counts[:-1].cumsum(), padding), -1)
    order = torch.from_numpy(padded)
    return Columns(size, len(order), order, order[::size])


def _cost(counts: Indices, size: int) -> int:
    return int((-(-counts // size)).sum()) * (size + _GROUP_COST)
