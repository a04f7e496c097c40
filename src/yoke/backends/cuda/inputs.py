"""A batch as the kernels read it: four tables of int32 records, at fixed addresses on the card.

    tokens   (token, position, row, time, height, width)        one for each token; padding has row -1
    long     (first token, count, row, position, start, stop)   tiles of the chunks of several tokens
    short    the same                                           pieces of the contexts of one-token chunks
    merges   (token, first short tile, count)                   for each context that is in several pieces

A tile attends from `count` tokens, the first of them at `position`, to the positions [start, stop).
Padding has a count of 0.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from yoke.backends.batch import Batch, Indices
from yoke.backends.cuda.card import Card

# Records are padded to a multiple of 16 bytes, since Triton compiles a kernel anew for other alignments.
TOKEN_FIELDS, TILE_FIELDS, MERGE_FIELDS = tl.constexpr(8), tl.constexpr(8), tl.constexpr(4)
PAGE = tl.constexpr(16)  # blocks are cut into pages of this many tokens, so one kernel serves any block size
MOST_PIECES = tl.constexpr(128)
_PIECE_UNIT = 64  # positions; a multiple of the keys that attention reads at a time
_FIELDS = (TOKEN_FIELDS.value, TILE_FIELDS.value, TILE_FIELDS.value, MERGE_FIELDS.value)


class Shape(NamedTuple):
    """The length of each table. With it, all of a forward pass's launches are fixed."""

    tokens: int
    long: int
    short: int
    merges: int


class Tables(NamedTuple):
    tokens: Tensor
    long: Tensor
    short: Tensor
    merges: Tensor
    pages: Tensor  # [rows, pages]: where each page of a row's context lies in the cache


class Inputs:
    def __init__(self, card: Card, batch: Batch, tile_tokens: int, pieces: int) -> None:
        """The contexts of a step's one-token chunks are cut, in all, into about `pieces` equal pieces."""
        self._card, self._batch = card, batch
        self._tile_tokens, self._pieces = tile_tokens, min(pieces, MOST_PIECES.value)
        self._block_pages = np.arange(batch.block_size // PAGE.value)
        rows, blocks = batch.block_table.shape
        tokens = len(batch.tokens)
        largest = self.padded(tokens)._replace(long=tokens)
        self._buffer = torch.zeros(int(np.dot(largest, _FIELDS)), dtype=torch.int32, device=card.device)
        self._pages = self._buffer.new_zeros(rows, blocks * len(self._block_pages))

    def padded(self, tokens: int) -> Shape:
        """A shape that holds any batch of up to `tokens` tokens, if each attends by itself."""
        return Shape(tokens, 0, tokens + self._pieces, min(tokens, self._pieces))

    def tables(self, shape: Shape) -> Tables:
        tokens, long, short, merges = (
            self._buffer[span].view(-1, fields) for span, fields in zip(_spans(shape), _FIELDS, strict=True)
        )
        return Tables(tokens, long, short, merges, self._pages)

    def clear(self, shape: Shape) -> None:
        """Nothing but padding, so that a forward pass leaves the cache alone."""
        self._upload(shape, [], [], [], [])

    def fill(self, shape: Shape | None) -> Shape:
        """Copy the batch to the card. To fit a `padded` shape, each token becomes a chunk of its own."""
        batch = self._batch
        self._add_pages()
        count, chunks = int(batch.token_count[0]), int(batch.chunk_count[0])
        firsts, rows = batch.starts[:chunks], batch.rows[:chunks]
        lengths = batch.starts[1 : chunks + 1] - firsts
        owners = rows.repeat(lengths)
        tokens = [batch.tokens[:count], batch.positions[:count], owners, *batch.coordinates[:, :count]]
        if shape or count == chunks:
            long, single = [], np.arange(count)
        else:
            several = lengths > 1
            long, single = self._tile(firsts[several], lengths[several], rows[several]), firsts[~several]
        short, merges = self._cut(single, owners[single])
        shape = shape or Shape(count, len(long[0]) if long else 0, len(short[0]), len(merges[0]))
        self._upload(shape, tokens, long, short, merges)
        return shape

    def _add_pages(self) -> None:
        if changed := self._batch.new_blocks:
            entries = np.array([changed, self._batch.block_table.take(changed)])
            pages = entries[:, :, None] * len(self._block_pages) + self._block_pages
            places, values = self._card.upload(pages.reshape(2, -1))
            self._pages.view(-1).index_copy_(0, places, values.int())

    def _tile(self, firsts: Indices, lengths: Indices, rows: Indices) -> list[Indices]:
        chunk, index = _enumerate(-(-lengths // self._tile_tokens))
        first = firsts[chunk] + index * self._tile_tokens
        count = np.minimum(lengths[chunk] - index * self._tile_tokens, self._tile_tokens)
        position = self._batch.positions[first]
        order = np.argsort(-position)  # the longest start first, so that none is left to run alone
        columns = (first, count, rows[chunk], position, np.zeros_like(first), position + count)
        return [column[order] for column in columns]

    def _cut(self, firsts: Indices, rows: Indices) -> tuple[list[Indices], list[Indices]]:
        """Pieces of one length, so that a long context among short ones does not hold up the step."""
        contexts = self._batch.positions[firsts] + 1
        length = (int(contexts.sum()) // (self._pieces * _PIECE_UNIT) + 1) * _PIECE_UNIT
        counts = -(-contexts // length)
        chunk, index = _enumerate(counts)
        context, start = contexts[chunk], index * length
        stop = np.minimum(start + length, context)
        cut = counts > 1
        return (
            [firsts[chunk], np.ones_like(chunk), rows[chunk], context - 1, start, stop],
            [firsts[cut], (counts.cumsum() - counts)[cut], counts[cut]],
        )

    def _upload(self, shape: Shape, *tables: list[Indices]) -> None:
        spans = _spans(shape)
        staging = np.zeros(spans[-1].stop, np.int32)
        staging[spans[0]][2 :: _FIELDS[0]] = -1
        for span, fields, columns in zip(spans, _FIELDS, tables, strict=True):
            records = staging[span].reshape(-1, fields)
            for field, column in enumerate(columns):
                records[: len(column), field] = column
        self._card.upload(staging, self._buffer[: len(staging)])


def _spans(shape: Shape) -> list[slice]:
    spans, start = [], 0
    for records, fields in zip(shape, _FIELDS, strict=True):
        spans.append(slice(start, start := start + records * fields))
    return spans


def _enumerate(counts: Indices) -> tuple[Indices, Indices]:
    """For `counts[i]` items of each owner i: every item's owner, and its number among that owner's."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
