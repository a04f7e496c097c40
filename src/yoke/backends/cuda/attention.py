"""Paged attention, and the write to the cache that comes before it.

Shapes: T tokens, Q and K this rank's query and KV heads, D the head size. `qkv` is [T, Q + 2 K, D].
The cache is [2 K, slots, D], keys before values, so the tokens of a page lie together for each head.

Triton compiles a kernel anew when an integer becomes 1 or a multiple of 16. So every integer is exempt
from that but the head size, whose alignment is what makes loads wide.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from yoke.backends.base import HeadNorms, Heads
from yoke.backends.cuda.card import Card
from yoke.backends.cuda.inputs import MERGE_FIELDS, MOST_PIECES, PAGE, TILE_FIELDS, TOKEN_FIELDS, Tables

_STORED_HEADS = tl.constexpr(16)  # by one program
_MERGED_PIECES = tl.constexpr(16)  # at a time
_NO_WINDOW = 2**30
_PROGRAMS_PER_PROCESSOR = 3  # of a decode tile: as many as fit at once, by registers and shared memory


class Tiling(NamedTuple):
    rows: int  # a row is one query head of one token; those of a program share a KV head
    keys: int  # positions at a time
    warps: int
    stages: int


class Attention:
    """How one rank's heads are launched on one card."""

    def __init__(self, card: Card, heads: Heads) -> None:
        self._dims = max(64, triton.next_power_of_2(heads.size))
        wide, hopper = self._dims > 128, card.shared_bytes > 200 << 10
        # The largest that spill no registers. Before Hopper, keys pass through registers too.
        self._long = Tiling(64 if wide else 128, 64 if self._dims <= (128 if hopper else 64) else 32, 8, 3)
        # Looking up the pages takes stages of its own: it needs five to have two tiles of keys in flight.
        self._short = Tiling(16, 32 if wide else 64, 4, 5 if hopper else 3)
        self.tile_tokens = max(1, self._long.rows // heads.group)
        programs = card.processors * _PROGRAMS_PER_PROCESSOR
        self.pieces = math.ceil(programs / max(1, _programs(heads, self._short)))

    def __call__(
        self,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor,
        rotation: Tensor | None,
        norms: HeadNorms | None,
        tables: Tables,
    ) -> Tensor:
        """The queries in `qkv` are normed and rotated in place. Rows of padding come out holding anything."""
        queries, kv_heads, size = len(heads.queries), len(heads.kv), heads.size
        out = qkv.new_empty(len(qkv), queries * size)
        if not queries:
            return out
        # Each piece of a context leaves its own output, and the log of its weight.
        pieces = qkv.new_empty(max(1, len(tables.short)), queries, size, dtype=torch.float32)
        weights = pieces.new_empty(pieces.shape[:2])
        layout = (qkv, cache, tables.pages, tables.pages.shape[1], cache.shape[1], queries, kv_heads, size)

        _store[len(qkv), math.ceil((queries + 2 * kv_heads) / _STORED_HEADS.value)](
            *layout,
            tables.tokens,
            *((weights, 0) if rotation is None else (rotation, 1)),
            *_axes(heads),
            *((weights, weights, 0.0, 0) if norms is None else (norms.query, norms.key, float(norms.eps), 1)),
            DIMS=self._dims,
        )
        for tiles, tiling in ((tables.long, self._long), (tables.short, self._short)):
            if len(tiles):
                _attend[(len(tiles) * _programs(heads, tiling),)](
                    *layout,
                    *(tiles, out, pieces, weights),
                    heads.group,
                    heads.queries.start - heads.kv.start * heads.group,
                    heads.window or _NO_WINDOW,
                    math.log2(math.e) * (heads.scale or size**-0.5),
                    ROWS=tiling.rows,
                    KEYS=tiling.keys,
                    DIMS=self._dims,
                    SHORT=tiling is self._short,
                    num_warps=tiling.warps,
                    num_stages=tiling.stages,
                )
        if len(tables.merges):
            _merge[len(tables.merges), queries](tables.merges, pieces, weights, out, size, DIMS=self._dims)
        return out


def _programs(heads: Heads, tiling: Tiling) -> int:
    """For each tile. A group of more heads than a program has rows takes several."""
    return len(heads.kv) * math.ceil(heads.group / tiling.rows)


def _axes(heads: Heads) -> tuple[int, int, int]:
    """The field of a token's record that turns the first frequency, and where the next two take over."""
    if not heads.sections:
        return 1, heads.size, heads.size
    time, height, _ = heads.sections
    return 3, time, time + height


_COUNTS = ["row_pages", "slots", "queries", "kv_heads"]


@triton.jit(do_not_specialize=[*_COUNTS, "rotates", "field", "second_axis", "third_axis", "normed"])
def _store(
    qkv: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    row_pages: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    kv_heads: tl.tensor,
    size: tl.tensor,
    tokens: tl.tensor,
    rotation: tl.tensor,  # not read unless `rotates`
    rotates: tl.tensor,
    field: tl.tensor,
    second_axis: tl.tensor,
    third_axis: tl.tensor,
    query_norm: tl.tensor,  # neither is read unless `normed`
    key_norm: tl.tensor,
    eps: tl.tensor,
    normed: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(tokens + token * TOKEN_FIELDS + 1)
    row = tl.load(tokens + token * TOKEN_FIELDS + 2)
    if row < 0:
        return
    head = tl.program_id(1) * _STORED_HEADS + tl.arange(0, _STORED_HEADS)[:, None]
    dim = tl.arange(0, DIMS // 2)[None, :]
    half = tl.multiple_of(size // 2, 8)
    held = (head < queries + 2 * kv_heads) & (dim < half)
    source = qkv + (token * (queries + 2 * kv_heads) + head) * size + dim
    first = tl.load(source, held, 0.0).to(tl.float32)
    second = tl.load(source + half, held, 0.0).to(tl.float32)

    turned = head < queries + kv_heads  # values pass as they are
    if normed != 0:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / size + eps)
        gains = tl.where(head < queries, query_norm + dim, key_norm + dim)
        first = tl.where(turned, first * scale * tl.load(gains, held, 0.0), first)
        second = tl.where(turned, second * scale * tl.load(gains + half, held, 0.0), second)

    axis = (dim >= second_axis).to(tl.int32) + (dim >= third_axis).to(tl.int32)
    angles = rotation + tl.load(tokens + token * TOKEN_FIELDS + field + axis).to(tl.int64) * size + dim
    cos = tl.where(turned, tl.load(angles, dim < half * rotates, 1.0), 1.0)
    sin = tl.where(turned, tl.load(angles + half, dim < half * rotates, 0.0), 0.0)
    low = (first * cos - second * sin).to(qkv.dtype.element_ty)
    high = (second * cos + first * sin).to(qkv.dtype.element_ty)

    page = tl.load(pages + row.to(tl.int64) * row_pages + position // PAGE)
    target = cache + ((head - queries).to(tl.int64) * slots + page * PAGE + position % PAGE) * size + dim
    tl.store(source, low, held & (head < queries))
    tl.store(source + half, high, held & (head < queries))
    tl.store(target, low, held & (head >= queries))
    tl.store(target + half, high, held & (head >= queries))


@triton.jit(do_not_specialize=[*_COUNTS, "group", "skipped", "window"])
def _attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    row_pages: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    kv_heads: tl.tensor,
    size: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    pieces: tl.tensor,
    weights: tl.tensor,
    group: tl.tensor,
    skipped: tl.tensor,  # query heads of the first group that another rank holds
    window: tl.tensor,
    scale: tl.tensor,  # to scores in base 2
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    passes = (group + ROWS - 1) // ROWS
    index = program // (kv_heads * passes)
    tile = tiles + index * TILE_FIELDS
    count = tl.load(tile + 1)
    if count == 0:
        return
    first, row, position = tl.load(tile), tl.load(tile + 2), tl.load(tile + 3)
    start, stop = tl.load(tile + 4), tl.load(tile + 5)

    kv = program // passes % kv_heads
    together = tl.minimum(group, ROWS)
    offset = tl.arange(0, ROWS) // together
    member = program % passes * ROWS + tl.arange(0, ROWS) % together
    head = kv * group + member - skipped
    live = (offset < count) & (member < group) & (head >= 0) & (head < queries)
    token = (first + offset).to(tl.int64)
    dim = tl.arange(0, DIMS)[None, :]
    held = live[:, None] & (dim < size)
    q = tl.load(qkv + ((token * (queries + 2 * kv_heads) + head) * size)[:, None] + dim, held, 0.0)

    keys = cache + kv.to(tl.int64) * slots * size
    values = keys + kv_heads.to(tl.int64) * slots * size
    context = (keys, values, pages + row.to(tl.int64) * row_pages, size)
    # The peak starts finite, so that a row which sees nothing gets a total of 0, and not NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.full([ROWS], 0, tl.float32)
    mix = tl.full([ROWS, DIMS], 0, tl.float32)
    own = position + offset
    begin = tl.maximum(start, tl.maximum(position + 1 - window, 0) // KEYS * KEYS)
    if not SHORT:
        # Most of a long prompt is seen by all the tile's rows, and needs no mask.
        clear = tl.where(stop > window, begin, (position + 1) // KEYS * KEYS)
        peak, total, mix = _sweep(q, context, begin, clear, own, window, scale, peak, total, mix, KEYS, False)
        begin = clear
    peak, total, mix = _sweep(q, context, begin, stop, own, window, scale, peak, total, mix, KEYS, True)

    mix *= (1 / tl.maximum(total, 1e-30))[:, None]
    if SHORT:  # noqa: SIM102 (the first test is made at compile time)
        if (start > 0) | (stop <= position):
            piece = index.to(tl.int64) * queries + head
            tl.store(pieces + (piece * size)[:, None] + dim, mix, held)
            tl.store(weights + piece, peak + tl.log2(total), live)
            return
    tl.store(out + ((token * queries + head) * size)[:, None] + dim, mix.to(out.dtype.element_ty), held)


@triton.jit
def _sweep(
    q: tl.tensor,
    context: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    own: tl.tensor,  # each row's position
    window: tl.tensor,
    scale: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    mix: tl.tensor,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold positions [start, stop) into a running softmax. Slots past `stop` may hold NaN: none is read."""
    keys, values, pages, size = context
    dim = tl.arange(0, q.shape[1])[None, :]
    for base in range(start, stop, KEYS):
        position = base + tl.arange(0, KEYS)
        if MASKED:
            page = tl.load(pages + position // PAGE, position < stop, 0)
            held = (position < stop)[:, None] & (dim < size)
        else:
            page = tl.load(pages + position // PAGE)
            held = dim < size
        place = ((page * PAGE + tl.arange(0, KEYS) % PAGE).to(tl.int64) * size)[:, None] + dim
        scores = tl.dot(q, tl.trans(tl.load(keys + place, held, 0.0)))
        if MASKED:
            distance = own[:, None] - position[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        decay = tl.exp2(peak - higher)
        shares = tl.exp2(scores * scale - higher[:, None])
        total = total * decay + tl.sum(shares, 1)
        mix = tl.dot(shares.to(q.dtype), tl.load(values + place, held, 0.0), mix * decay[:, None])
        peak = higher
    return peak, total, mix


@triton.jit
def _merge(
    merges: tl.tensor,
    pieces: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    merge = merges + tl.program_id(0) * MERGE_FIELDS
    count = tl.load(merge + 2)
    if count == 0:
        return
    token, first = tl.load(merge).to(tl.int64), tl.load(merge + 1).to(tl.int64)
    head, queries = tl.program_id(1), tl.num_programs(1)
    every = tl.arange(0, MOST_PIECES)
    logs = tl.load(weights + (first + every) * queries + head, every < count, -float("inf"))
    peak = tl.max(logs, 0)
    dim = tl.arange(0, DIMS)
    mix = tl.full([_MERGED_PIECES, DIMS], 0, tl.float32)
    for base in range(0, count, _MERGED_PIECES):
        number = base + tl.arange(0, _MERGED_PIECES)[:, None]
        piece = (first + number) * queries + head
        share = tl.exp2(tl.load(weights + piece, number < count, -float("inf")) - peak)
        mix += share * tl.load(pieces + piece * size + dim[None, :], (number < count) & (dim < size), 0.0)
    merged = tl.sum(mix, 0) / tl.sum(tl.exp2(logs - peak), 0)
    tl.store(out + (token * queries + head) * size + dim, merged.to(out.dtype.element_ty), dim < size)
