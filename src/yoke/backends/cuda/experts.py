"""A layer's experts, in launches that depend only on the number of tokens, so that a graph can hold them.

A pair is one of a token's choices: pair p is choice p % chosen of token p // chosen.

    choices  [pairs]          the pair's expert, counted among those held; -1 for another rank's, or padding
    shares   [pairs]          its weight in the token's sum
    members  [held, tokens]   each expert's pairs, of which it has `counts`

A product has a program for as many tiles of pairs as there could be. Those past the real number end at
once, so an expert that no token chose is not read.
"""

import math
from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from yoke.backends.base import Routing
from yoke.backends.cuda import rowwise
from yoke.backends.cuda.inputs import TOKEN_FIELDS
from yoke.backends.cuda.packing import Packed
from yoke.backends.cuda.product import NARROW, WIDE, accumulate, reorder
from yoke.backends.weights import Weight
from yoke.model_config import Activation

_ROUTED_TOKENS = tl.constexpr(4)  # by one program: a warp for each
_LISTED_PAIRS = tl.constexpr(2048)  # at a time
_COLUMNS = tl.constexpr(1024)  # of one program


class Experts:
    def __init__(
        self,
        routing: Routing,
        weights: Iterable[tuple[Weight, Weight]],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._routing = routing
        self._stacks: list[Packed] = []  # the gated matrices, and those that follow them
        for index, pair in enumerate(weights):
            self._stacks = self._stacks or [Packed(each, len(routing.held), dtype, device) for each in pair]
            for stack, weight in zip(self._stacks, pair, strict=True):
                stack.put(index, weight)

    def __call__(self, x: Tensor, logits: Tensor, records: Tensor, activation: Activation) -> Tensor:
        """This rank's part of each token's sum. `records` is the step's table of tokens."""
        routing, (tokens, width) = self._routing, x.shape
        if not routing.held:
            return torch.zeros_like(x)
        held, pairs = len(routing.held), tokens * routing.chosen
        choices, counts, members = (records.new_empty(shape) for shape in (pairs, held, (held, tokens)))
        shares = x.new_empty(pairs, dtype=torch.float32)
        _route[(math.ceil(tokens / _ROUTED_TOKENS.value),)](
            *(logits, records, choices, shares, tokens, routing.experts, routing.held.start, held),
            *(routing.chosen, int(routing.renormalize)),
            EXPERTS=_lanes(routing.experts),
        )
        _list_members[(held,)](choices, counts, members, tokens, pairs, num_warps=8)
        up, down = self._stacks
        hidden = rowwise.activate(self._multiply(x, up, choices, counts, members), activation, True)
        results = self._multiply(hidden, down, choices, counts, members)
        out = torch.empty_like(x)
        _combine[tokens, math.ceil(width / _COLUMNS.value)](
            results, choices, shares, out, width, routing.chosen
        )
        return out

    def _multiply(self, x: Tensor, stack: Packed, choices: Tensor, counts: Tensor, members: Tensor) -> Tensor:
        """`x` has a row for each token or for each pair. The rows of pairs with no expert hold anything."""
        x, pairs, (held, tokens) = reorder(x, stack, choices), len(choices), members.shape
        tiling = NARROW if pairs <= NARROW.rows * self._routing.experts * 3 // 4 else WIDE
        tiles = min(held * math.ceil(tokens / tiling.rows), pairs // tiling.rows + held, pairs)
        out = x.new_empty(pairs, stack.outputs)
        _grouped_product[math.ceil(stack.outputs / tiling.outputs), tiles](
            *(x, x.shape[1], pairs // len(x), *stack.arguments, stack.steps, stack.groups),
            *(counts, members, held, tokens, out, stack.outputs),
            EXPERTS=_lanes(held),
            **tiling.constants(stack),
        )
        return out


def _lanes(experts: int) -> int:
    return max(32, int(triton.next_power_of_2(experts)))


@triton.jit(do_not_specialize=["tokens", "experts", "first", "held", "chosen", "renormalize"])
def _route(
    logits: tl.tensor,
    records: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    chosen: tl.tensor,
    renormalize: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    """Whatever the logits hold, a token chooses distinct experts, the first among equals."""
    token = tl.program_id(0) * _ROUTED_TOKENS + tl.arange(0, _ROUTED_TOKENS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    exists = (token < tokens) & (expert < experts)
    logit = tl.load(logits + token * experts + expert, exists, -float("inf")).to(tl.float32)
    weight = tl.exp(logit - tl.max(logit, 1)[:, None])
    # As integers, floats that are not negative keep their order, and NaN has a place in it.
    standing = tl.where(exists, weight.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    place = tl.full([_ROUTED_TOKENS, EXPERTS], -1, tl.int32)  # among the token's choices
    for choice in range(chosen):
        best = tl.min(tl.where(standing == tl.max(standing, 1)[:, None], expert, EXPERTS), 1)[:, None]
        place = tl.where(expert == best, choice, place)
        standing = tl.where(expert == best, -1, standing)
    total = tl.sum(tl.where((place >= 0) | (renormalize == 0), weight, 0.0), 1)[:, None]
    real = tl.load(records + token * TOKEN_FIELDS + 2, token < tokens, -1) >= 0
    own = real & (expert >= first) & (expert < first + held)
    pair = token * chosen + place
    tl.store(choices + pair, tl.where(own, expert - first, -1), exists & (place >= 0))
    tl.store(shares + pair, weight / total, exists & (place >= 0))


@triton.jit(do_not_specialize=["tokens", "pairs"])
def _list_members(
    choices: tl.tensor, counts: tl.tensor, members: tl.tensor, tokens: tl.tensor, pairs: tl.tensor
) -> None:
    expert = tl.program_id(0)
    count = 0
    for base in range(0, pairs, _LISTED_PAIRS):
        pair = base + tl.arange(0, _LISTED_PAIRS)
        own = (tl.load(choices + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(members + expert * tokens + count + tl.cumsum(own, 0) - 1, pair, own != 0)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["serves", "group", "steps", "groups", "held", "tokens"])
def _grouped_product(
    x: tl.tensor,
    inputs: tl.tensor,
    serves: tl.tensor,  # pairs to a row of `x`
    words: tl.tensor,
    factors: tl.tensor,
    height: tl.tensor,
    group: tl.tensor,
    steps: tl.tensor,
    groups: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    held: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    KIND: tl.constexpr,
    PLANES: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIFORM: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    tile, every = tl.program_id(1), tl.arange(0, EXPERTS)
    tiles = (tl.load(counts + every, every < held, 0) + ROWS - 1) // ROWS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= held:
        return
    member = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)[None, :]
    live = member < tl.load(counts + expert)
    pair = tl.load(members + expert * tokens + member, live, 0)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    skipped = expert.to(tl.int64) * height
    matrix = (words + skipped * steps * DEPTH, factors + skipped * groups, height, group)
    rows = x + (pair // serves).to(tl.int64) * inputs
    total = accumulate(rows, live, inputs, matrix, output, 0, steps, KIND, PLANES, DEPTH, UNIFORM)
    target = out + pair.to(tl.int64) * outputs + output
    tl.store(target, total.to(out.dtype.element_ty), live & (output < outputs))


@triton.jit(do_not_specialize=["chosen"])
def _combine(
    results: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    chosen: tl.tensor,
) -> None:
    """In the order of the choices, so that a step gives the same bits each time."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.full([_COLUMNS], 0, tl.float32)
    for choice in tl.range(chosen, loop_unroll_factor=4):
        pair = token * chosen + choice
        own = tl.load(choices + pair) >= 0
        result = tl.load(results + pair * width + column, column < tl.where(own, width, 0), 0.0)
        total += tl.where(own, tl.load(shares + pair), 0.0) * result.to(tl.float32)
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), column < width)
