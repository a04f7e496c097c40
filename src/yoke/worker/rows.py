"""A worker's copy of the running requests, and the arrays that a step builds from it."""

import hashlib
import math
from array import array
from collections.abc import Sequence

import numpy as np

from yoke.backends.batch import DRAW, Batch, Draws
from yoke.protocol import Admission, Chunk

_GREEDY_BELOW = 1e-5  # as in vLLM; it also keeps 1 / temperature finite


class Row:
    def __init__(self, admission: Admission) -> None:
        sampler = self.sampler = admission.sampler
        self.tokens = array("q", admission.tokens)
        self.prompt_length = admission.prompt_length
        self.block_count = 0
        self.penalized = bool(
            sampler.repetition_penalty != 1 or sampler.frequency_penalty or sampler.presence_penalty
        )
        self.key = int.from_bytes(hashlib.sha256(f"{sampler.seed}/{sampler.choice}".encode()).digest()[:8])


class RowTable:
    """Kernels check no bounds, so every index is checked here, on its way into the batch."""

    def __init__(self, batch: Batch, vocab_size: int, blocks: int, max_model_len: int) -> None:
        self._batch = batch
        self._vocab_size, self._blocks, self._max_model_len = vocab_size, blocks, max_model_len
        self._rows: dict[int, Row] = {}

    def __getitem__(self, row: int) -> Row:
        return self._rows[row]

    def admit(self, admission: Admission) -> None:
        sampler = admission.sampler
        _check("row", [admission.row], len(self._batch.rows))
        _check("token", [*admission.tokens, *sampler.logit_bias, *sampler.stop_tokens], self._vocab_size)
        _check("top_k", [sampler.top_k], self._vocab_size + 1)
        self._rows[admission.row] = Row(admission)

    def fill_batch(self, chunks: Sequence[Chunk]) -> None:
        batch = self._batch
        tokens, positions, starts = array("q"), array("q"), [0]
        for chunk in chunks:
            row = self._rows[chunk.row]
            if chunk.tokens:
                _check("token", chunk.tokens, self._vocab_size)
                row.tokens[chunk.stop - len(chunk.tokens) :] = array("q", chunk.tokens)
            if chunk.blocks:
                _check("block", chunk.blocks, self._blocks)
                batch.block_table[chunk.row, row.block_count : row.block_count + len(chunk.blocks)] = (
                    chunk.blocks
                )
                row.block_count += len(chunk.blocks)
            limit = min(len(row.tokens), row.block_count * batch.block_size, self._max_model_len)
            if not 0 <= chunk.start < chunk.stop <= limit:
                raise IndexError(f"positions {chunk.start} to {chunk.stop} are outside the row's {limit}")
            tokens += row.tokens[chunk.start : chunk.stop]
            positions.extend(range(chunk.start, chunk.stop))
            starts.append(len(tokens))
        batch.tokens[: len(tokens)] = tokens
        batch.positions[: len(tokens)] = positions
        batch.starts[: len(starts)] = starts
        batch.rows[: len(chunks)] = [chunk.row for chunk in chunks]
        batch.token_count[0], batch.chunk_count[0] = len(tokens), len(chunks)

    def draws(self, chunks: Sequence[Chunk]) -> Draws:
        settings = []
        bias_tokens, bias_values, history = array("q"), array("f"), array("q")
        for chunk in chunks:
            row = self._rows[chunk.row]
            sampler, bias_start, history_start = row.sampler, len(bias_tokens), len(history)
            if sampler.logit_bias:
                bias_tokens.extend(sampler.logit_bias)
                bias_values.extend(sampler.logit_bias.values())
            if chunk.stop - row.prompt_length < sampler.min_tokens:
                bias_tokens.extend(sampler.stop_tokens)
                bias_values.extend([-math.inf] * len(sampler.stop_tokens))
            if row.penalized:
                history += row.tokens[: chunk.stop]
            settings.append(
                (
                    *(row.key, chunk.stop, sampler.top_k, row.prompt_length),
                    *(bias_start, len(bias_tokens), history_start, len(history)),
                    *(sampler.repetition_penalty, sampler.frequency_penalty, sampler.presence_penalty),
                    0 if sampler.temperature < _GREEDY_BELOW else sampler.temperature,
                    *(sampler.min_p, sampler.top_p),
                )
            )
        return Draws(
            np.array(settings, DRAW), np.asarray(bias_tokens), np.asarray(bias_values), np.asarray(history)
        )


def _check(kind: str, indices: Sequence[int], limit: int) -> None:
    if min(indices) < 0 or max(indices) >= limit:
        raise IndexError(f"a {kind} is outside [0, {limit})")
