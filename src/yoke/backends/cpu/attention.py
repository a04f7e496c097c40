"""Attention over the paged cache.

A page holds one KV head of one block, in bfloat16, already packed as the micro-kernel's panels:

    keys   [D / 2, block size, 2]      values [block size / 2, D, 2]

The work is cut into tasks: a few consecutive tokens of one request. A job is one task on one KV
head, and its rows are those tokens times the query heads that read that KV head.

The softmax runs over spans that start at multiples of SPAN, and lanes hold the same positions in any
batch. A position that a row may not see weighs exactly zero. So a row's bits depend neither on its
task nor on the block size.
"""

import math

import numpy as np
from numpy.typing import NDArray

from yoke.backends.base import HeadNorms, Heads
from yoke.backends.batch import Batch, Indices
from yoke.backends.cpu.jit import Floats, Ints, Words, as_halves, as_words, helper
from yoke.backends.cpu.simd import (
    ACTIVATION,
    ACTIVATION_BYTES,
    LANES,
    LOG2E,
    PANEL,
    Activations,
    as_activations,
    exp2,
    largest,
    leading,
    load,
    maximum,
    splat,
    store,
    store_activations,
    store_bf16,
    store_in_pairs,
    total,
)
from yoke.backends.cpu.tape import Buffer, Jobs, Kernel, Tape
from yoke.backends.cpu.tile import TILE_ROWS, cache_tile

SPAN = 256
_SCORES = SPAN + LANES  # a row's stride, which keeps the rows in different cache sets
_TASK_ROWS = 48
_TASK = 4  # words: the first token's index in the batch, the tokens, the first's position, the request's row


def task_tokens(group: int) -> int:
    """Even, so that two tokens whose values share a pair are stored by one job."""
    return max(2, _TASK_ROWS // group // 2 * 2)


def scratch_floats(group: int, head_size: int) -> int:
    return task_tokens(group) * group * (_SCORES + 2 * head_size + 2 * LANES)


class Tasks:
    """The step's tasks, listed once for all layers."""

    def __init__(self, tape: Tape, batch: Batch, group: int) -> None:
        self.table: Indices = np.zeros((len(batch.tokens), _TASK), np.int64)
        self.count: Indices = np.zeros(1, np.int64)
        tape.call(
            _list_tasks,
            Jobs(),
            chunk_count=batch.chunk_count,
            starts=batch.starts,
            rows=batch.rows,
            positions=batch.positions,
            most=task_tokens(group),
            tasks=self.table,
            task_count=self.count,
        )


def attend(
    tape: Tape,
    batch: Batch,
    tasks: Tasks,
    qkv: Buffer,
    heads: Heads,
    cache: NDArray[np.uint32],
    rotation: NDArray[np.float32] | None,
    norms: HeadNorms | None,
) -> Buffer:
    assert qkv.width == (len(heads.queries) + 2 * len(heads.kv)) * heads.size
    assert len(heads.sections) in (0, 3) and sum(heads.sections) in (0, heads.size // 2)
    y = tape.like(qkv, len(heads.queries) * heads.size, ACTIVATION)
    common = {
        "tasks": tasks.table,
        "block_table": batch.block_table,
        "table_width": batch.block_table.shape[1],
        "block_size": batch.block_size,
        "cache": cache,
        "heads": len(heads.queries),
        "kv_heads": len(heads.kv),
        "size": heads.size,
        "qkv": qkv.array,
        "qkv_stride": qkv.stride,
    }
    tape.call(
        _prepare,
        Jobs(tasks.count),
        **common,
        rotation=rotation,
        rotated=rotation is not None,
        sections=np.cumsum([0, *heads.sections]),
        axes=len(heads.sections),
        coordinates=batch.coordinates,
        most_tokens=len(batch.tokens),
        query_norm=norms and norms.query,
        key_norm=norms and norms.key,
        eps=norms and np.array([norms.eps], np.float32),
        normed=norms is not None,
    )
    tape.call(
        _attend,
        Jobs(tasks.count, times=len(heads.kv)),
        **common,
        task_count=tasks.count,
        group=heads.group,
        skipped=heads.queries.start % heads.group,
        scale=np.array([LOG2E * (heads.scale or heads.size**-0.5)], np.float32),
        window=heads.window or 2**62,
        y=y.array,
        y_stride=y.stride,
    )
    return y


@Kernel
def _list_tasks(
    job: int,
    scratch: Floats,
    chunk_count: Ints,
    starts: Ints,
    rows: Ints,
    positions: Ints,
    most: int,
    tasks: Ints,
    task_count: Ints,
) -> None:
    count = 0
    for chunk in range(chunk_count[0]):
        first = starts[chunk]
        while first < starts[chunk + 1]:
            tokens = min(starts[chunk + 1] - first, most - positions[first] % most)
            task = tasks + count * _TASK
            task[0], task[1], task[2], task[3] = first, tokens, positions[first], rows[chunk]
            first += tokens
            count += 1
    task_count[0] = count


@helper
def _normalize(head: Floats, weight: Floats, eps: float, size: int) -> None:
    squares = splat(0)
    for i in range(0, size, LANES):
        squares += load(head + i) * load(head + i)
    scale = splat(1 / math.sqrt(total(squares) / size + eps))
    for i in range(0, size, LANES):
        store(head + i, load(head + i) * scale * load(weight + i))


@helper
def _rotate(head: Floats, angles: Floats, size: int, scratch: Floats) -> None:
    """RoPE. Half a head may end mid-vector, so the second half is written over the first's excess."""
    half = size // 2
    for i in range(0, half, LANES):
        store(
            scratch + i, load(head + i) * load(angles + i) - load(head + half + i) * load(angles + half + i)
        )
    for i in range(0, half, LANES):
        store(
            scratch + half + i,
            load(head + half + i) * load(angles + i) + load(head + i) * load(angles + half + i),
        )
    for i in range(0, size, LANES):
        store(head + i, load(scratch + i))


@Kernel
def _prepare(
    job: int,
    scratch: Floats,
    tasks: Ints,
    block_table: Ints,
    table_width: int,
    block_size: int,
    cache: Words,
    heads: int,
    kv_heads: int,
    size: int,
    qkv: Floats,
    qkv_stride: int,
    rotation: Floats,
    rotated: int,
    sections: Ints,  # [axes + 1]: the frequencies at which M-RoPE changes its axis
    axes: int,
    coordinates: Ints,  # [axes, most_tokens]
    most_tokens: int,
    query_norm: Floats,
    key_norm: Floats,
    eps: Floats,
    normed: int,
) -> None:
    """Normalize and turn the queries and keys in place, and store the keys and values."""
    task = tasks + job * _TASK
    page, narrow = block_size * size, scratch + (size + LANES)
    for token in range(task[1]):
        position, row = task[2] + token, qkv + (task[0] + token) * qkv_stride
        angles = narrow if axes else rotation + position * size
        for axis in range(axes):
            source = rotation + coordinates[axis * most_tokens + task[0] + token] * size
            for i in range(sections[axis], sections[axis + 1]):
                angles[i], angles[size // 2 + i] = source[i], source[size // 2 + i]
        for head in range(heads + kv_heads):
            if normed:
                _normalize(row + head * size, query_norm if head < heads else key_norm, eps[0], size)
            if rotated:
                _rotate(row + head * size, angles, size, scratch)

        block, slot = block_table[task[3] * table_width + position // block_size], position % block_size
        for head in range(kv_heads):
            key = row + (heads + head) * size
            value = key + kv_heads * size
            keys = cache + (block * kv_heads + head) * page
            values = keys + (page // 2 + slot // 2 * size)
            for i in range(0, size, LANES):
                store_bf16(as_halves(narrow) + i, load(key + i))
                store_in_pairs(values + i, load(value + i), slot % 2 == 1)
            for pair in range(size // 2):
                keys[pair * block_size + slot] = as_words(narrow)[pair]


@helper
def _multiply(
    rows: int,
    columns: int,
    a: Activations,
    a_stride: int,
    page: Words,
    page_stride: int,
    pairs: int,
    c: Floats,
    c_stride: int,
    resume: bool,
    ahead: Words,
) -> None:
    """c (+)= a @ page, tile by tile, while as much of the page `ahead` is prefetched."""
    for column in range(0, columns, PANEL):
        strips = -(-min(PANEL, columns - column) // LANES)
        for row in range(0, rows, TILE_ROWS):
            cache_tile(
                min(TILE_ROWS, rows - row), strips, a + row * a_stride, a_stride,
                page + column, page_stride, pairs, c + (row * c_stride + column), c_stride, resume,
                ahead + column * pairs, 0 if row else 4 * LANES * strips,
            )  # fmt: skip


@helper
def _weigh(
    scores: Floats, width: int, visible: int, peak: Floats, mass: Floats, sums: Floats, size: int
) -> None:
    """One span of a row's running softmax. The scores become weights, in place."""
    whole = min(visible, width) // LANES * LANES
    for i in range(max(whole, 0), width, LANES):
        store(scores + i, leading(load(scores + i), visible - i, -math.inf))
    top = load(peak)
    for i in range(0, width, LANES):
        top = maximum(load(scores + i), top)
    top = splat(largest(top))
    fade = exp2(load(peak) - top)
    store(peak, top)
    for i in range(0, size, LANES):
        store(sums + i, load(sums + i) * fade)
    weight = load(mass) * fade
    for i in range(0, width, LANES):
        v = exp2(load(scores + i) - top)
        weight += v
        store_activations(as_activations(scores) + i, v)
    store(mass, weight)


@Kernel
def _attend(
    job: int,
    scratch: Floats,
    tasks: Ints,
    block_table: Ints,
    table_width: int,
    block_size: int,
    cache: Words,
    heads: int,
    kv_heads: int,
    size: int,
    qkv: Floats,
    qkv_stride: int,
    task_count: Ints,
    group: int,
    skipped: int,  # query heads of the first group that another rank holds
    scale: Floats,
    window: int,
    y: Activations,
    y_stride: int,
) -> None:
    # Later tokens see more, so they go first, and the jobs that end the call are short.
    kv_head, index = divmod(job, task_count[0])
    task = tasks + (task_count[0] - 1 - index) * _TASK
    first_token, tokens, position, blocks = task[0], task[1], task[2], block_table + task[3] * table_width
    first_head = max(0, kv_head * group - skipped)
    readers = min(heads, (kv_head + 1) * group - skipped) - first_head
    rows, length, page = tokens * readers, position + tokens, block_size * size
    pages, block_words = cache + kv_head * page, kv_heads * page

    scores = scratch
    sums = scores + rows * _SCORES
    peaks = sums + rows * size
    masses = peaks + rows * LANES
    queries = as_activations(masses + rows * LANES)
    for token in range(tokens):
        for reader in range(readers):
            row = token * readers + reader
            query = qkv + ((first_token + token) * qkv_stride + (first_head + reader) * size)
            for i in range(0, size, LANES):
                store_activations(queries + (row * size + i), load(query + i) * splat(scale[0]))
                store(sums + (row * size + i), splat(0))
            store(peaks + row * LANES, splat(-1e30))
            store(masses + row * LANES, splat(0))

    for span in range(max(0, position + 1 - window) // SPAN * SPAN, length, SPAN):
        stop = min(span + SPAN, length)
        first_block, last_block = span // block_size, (stop - 1) // block_size
        for block in range(first_block, last_block + 1):
            start = max(span, block * block_size)
            keys = pages + (blocks[block] * block_words + start % block_size)
            ahead = (
                blocks[block + 1] * block_words
                if block < last_block
                else blocks[first_block] * block_words + page // 2
            )
            _multiply(
                rows, min(stop, (block + 1) * block_size) - start, queries, size, keys, block_size, size // 2,
                scores + (start - span), _SCORES, False, pages + ahead,
            )  # fmt: skip
        for token in range(tokens):
            for row in range(token * readers, (token + 1) * readers):
                for i in range(min(stop, position + token + 1 - window) - span):
                    scores[row * _SCORES + i] = -math.inf
                _weigh(
                    scores + row * _SCORES, stop - span, position + token + 1 - span,
                    peaks + row * LANES, masses + row * LANES, sums + row * size, size,
                )  # fmt: skip
        for block in range(first_block, last_block + 1):
            start = max(span, block * block_size)
            values = pages + (blocks[block] * block_words + page // 2 + start % block_size // 2 * size)
            following = blocks[min(block + 1, (length - 1) // block_size)] * block_words
            _multiply(
                rows, size, as_activations(scores) + (start - span), _SCORES * 4 // ACTIVATION_BYTES,
                values, size, (min(stop, (block + 1) * block_size) - start + 1) // 2, sums, size, True,
                pages + (following + page // 2 if block < last_block else following),
            )  # fmt: skip

    for token in range(tokens):
        for reader in range(readers):
            row = token * readers + reader
            output = y + ((first_token + token) * y_stride + (first_head + reader) * size)
            inverse = splat(1 / total(load(masses + row * LANES)))
            for i in range(0, size, LANES):
                store_activations(output + i, load(sums + (row * size + i)) * inverse)
