"""A worker's copy of the running requests, and the arrays that a step builds from it."""

import hashlib
import math
from array import array
from collections.abc import Mapping, MutableSequence, Sequence
from itertools import chain

import numpy as np

from yoke.backends.batch import DRAW, Batch, Draws, stand_in
from yoke.protocol import Admission, Chunk
from yoke.sampling import GREEDY_BELOW
from yoke.worker.masks import Restrictions


class Row:
    __slots__ = (
        "block_count",
        "penalized",
        "prompt_length",
        "restrictions",
        "room",
        "sampler",
        "stand_in",
        "tokens",
    )

    def __init__(self, admission: Admission, vocab_size: int) -> None:
        sampler = self.sampler = admission.sampler
        self.tokens = array("q", admission.tokens)
        self.prompt_length = admission.prompt_length
        self.stand_in = stand_in(admission.row)
        self.block_count = 0
        self.room = 0  # positions that its blocks hold, within the context
        self.penalized = bool(
            sampler.repetition_penalty != 1 or sampler.frequency_penalty or sampler.presence_penalty
        )
        restricted = (
            admission.guided or sampler.allowed_tokens is not None or sampler.bad_words or sampler.min_tokens
        )
        self.restrictions = Restrictions(admission, vocab_size) if restricted else None


class RowTable:
    """Kernels check no bounds, so every index is checked here, on its way into the batch.

    A decode step has hundreds of chunks, so whatever can be is worked out once, at a row's admission.
    """

    def __init__(self, batch: Batch, vocab_size: int, blocks: int, max_model_len: int) -> None:
        self._batch = batch
        self._vocab_size, self._blocks, self._max_model_len = vocab_size, blocks, max_model_len
        self._rows: dict[int, Row] = {}
        self._settings = np.zeros(len(batch.rows), DRAW)
        self._listing: set[int] = set()  # rows whose draws may need a bias, a history or a mask
        self.guided: set[int] = set()
        self.dependent: set[int] = set()  # rows for which what may be drawn depends on the last token
        self.scored: set[int] = set()

    def __getitem__(self, row: int) -> Row:
        return self._rows[row]

    def admit(self, admission: Admission) -> None:
        sampler = admission.sampler
        _check("row", [admission.row], len(self._batch.rows))
        named = chain(
            sampler.logit_bias, sampler.stop_tokens, sampler.allowed_tokens or (), *sampler.bad_words
        )
        _check("token", [*admission.tokens, *named], self._vocab_size)
        counts = [sampler.top_k, sampler.logprobs or 0, sampler.prompt_logprobs or 0]
        _check("count of tokens", counts, self._vocab_size + 1)
        row = self._rows[admission.row] = Row(admission, self._vocab_size)
        key = int.from_bytes(hashlib.sha256(f"{sampler.seed}/{sampler.choice}".encode()).digest()[:8])
        self._settings[admission.row] = (
            *(admission.row, key, 0, sampler.top_k, row.prompt_length),
            *(0, 0, 0, 0, 0, 0),
            *(sampler.repetition_penalty, sampler.frequency_penalty, sampler.presence_penalty),
            0 if sampler.temperature < GREEDY_BELOW else sampler.temperature,
            *(sampler.min_p, sampler.top_p),
        )
        for group, belongs in (
            (self._listing, row.penalized or sampler.logit_bias or row.restrictions),
            (self.guided, admission.guided),
            (self.dependent, admission.guided or any(len(word) > 1 for word in sampler.bad_words)),
            (self.scored, sampler.logprobs is not None),
        ):
            (group.add if belongs else group.discard)(admission.row)

    def fill_batch(self, chunks: Sequence[Chunk]) -> None:
        batch, rows = self._batch, self._rows
        batch.new_blocks.clear()
        tokens: list[int] = []
        positions: list[int] = []
        starts = [0]
        for chunk in chunks:
            row, start, stop = rows[chunk.row], chunk.start, chunk.stop
            if chunk.tokens:
                self._add_tokens(row, chunk)
            if chunk.blocks:
                self._add_blocks(row, chunk)
            if start < 0 or stop > row.room:
                raise IndexError(f"positions {start} to {stop} are outside the row's blocks")
            if stop - start == 1:
                tokens.append(row.tokens[start])
                positions.append(start)
            elif start < stop <= len(row.tokens):
                tokens += row.tokens[start:stop]
                positions += range(start, stop)
            else:
                raise IndexError(f"positions {start} to {stop} are outside the row's tokens")
            starts.append(len(tokens))
        batch.tokens[: len(tokens)] = tokens
        batch.positions[: len(tokens)] = positions
        batch.starts[: len(starts)] = starts
        batch.rows[: len(chunks)] = [chunk.row for chunk in chunks]
        batch.token_count[0], batch.chunk_count[0] = len(tokens), len(chunks)

    def draws(self, chunks: Sequence[Chunk], grammars: Mapping[tuple[int, int], bytes] = {}) -> Draws:
        """For the token at each chunk's `stop`. `grammars` has masks, by row and position."""
        rows = [chunk.row for chunk in chunks]
        settings = self._settings.take(rows)
        settings["position"] = [chunk.stop for chunk in chunks]
        bias_tokens, bias_values, history, masks = array("q"), array("f"), array("q"), array("B")
        if not self._listing.isdisjoint(rows):
            ends = [(0, 0, 0)]
            for chunk in chunks:
                row = self._rows[chunk.row]
                if bias := row.sampler.logit_bias:
                    bias_tokens.extend(bias)
                    bias_values.extend(bias.values())
                if row.restrictions:
                    masks.frombytes(mask := row.restrictions.mask(grammars.get((chunk.row, chunk.stop))))
                    bias_tokens.extend(row.restrictions.bans(row.tokens, chunk.stop, mask))
                    bias_values.extend([-math.inf] * (len(bias_tokens) - len(bias_values)))
                if row.penalized:
                    history += row.tokens[: chunk.stop]
                ends.append((len(bias_tokens), len(history), len(masks)))
            for name, bounds in zip(("bias", "history", "mask"), np.array(ends).T, strict=True):
                settings[f"{name}_start"], settings[f"{name}_stop"] = bounds[:-1], bounds[1:]
        return Draws(settings, *map(np.asarray, (bias_tokens, bias_values, history, masks)))

    def expect(self, chunks: Sequence[Chunk]) -> list[MutableSequence[int]]:
        """Give each chunk's row a stand-in for the token that is being drawn. Returns the rows' tokens."""
        texts: list[MutableSequence[int]] = []
        for chunk in chunks:
            row = self._rows[chunk.row]
            row.tokens.append(row.stand_in)
            texts.append(row.tokens)
        return texts

    def _add_tokens(self, row: Row, chunk: Chunk) -> None:
        _check("token", chunk.tokens, self._vocab_size)
        if len(row.tokens) > chunk.start + 1:
            # Wound back. If this rank has yet to finish the last step, that writes to the old array.
            row.tokens = row.tokens[: chunk.stop]
        row.tokens[chunk.stop - len(chunk.tokens) :] = array("q", chunk.tokens)

    def _add_blocks(self, row: Row, chunk: Chunk) -> None:
        _check("block", chunk.blocks, self._blocks)
        batch, start = self._batch, row.block_count
        row.block_count += len(chunk.blocks)
        row.room = min(row.block_count * batch.block_size, self._max_model_len)
        if row.block_count > batch.block_table.shape[1]:
            raise IndexError("a row has more blocks than the context needs")
        batch.block_table[chunk.row, start : row.block_count] = chunk.blocks
        offset = chunk.row * batch.block_table.shape[1]
        batch.new_blocks += range(offset + start, offset + row.block_count)


def _check(kind: str, indices: Sequence[int], limit: int) -> None:
    if min(indices) < 0 or max(indices) >= limit:
        raise IndexError(f"a {kind} is outside [0, {limit})")
