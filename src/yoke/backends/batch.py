"""A step's inputs, as the flat arrays that every back end reads."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

IMAGE = 2**31 - 1  # in place of a token whose embedding is one of `Batch.features`; in no rank's vocabulary


class Batch:
    """Allocated once and refilled for each step, so that a capture can keep the addresses.

    Tokens lie chunk after chunk. Chunk c is the tokens [starts[c], starts[c + 1]), at consecutive
    positions, and its blocks are `block_table[rows[c]]`.
    """

    def __init__(self, max_tokens: int, max_rows: int, max_blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.token_count: Indices = np.zeros(1, np.int64)
        self.chunk_count: Indices = np.zeros(1, np.int64)
        self.tokens: Indices = np.zeros(max_tokens, np.int64)
        self.positions: Indices = np.zeros(max_tokens, np.int64)
        self.starts: Indices = np.zeros(max_rows + 1, np.int64)
        self.rows: Indices = np.zeros(max_rows, np.int64)
        self.block_table: Indices = np.zeros((max_rows, max_blocks), np.int64)
        self.new_blocks: list[int] = []  # the entries of the flattened table that this step has set
        # Only for a model that sees images. Each token's time, height and width, by which M-RoPE turns it.
        self.coordinates: Indices = np.zeros((3, max_tokens), np.int64)
        # Runs of IMAGE tokens: the first's index, and a tensor [tokens, width] of their embeddings. Only
        # the rank with the vision encoder has them, and the sum over the vocabulary's shards spreads them.
        self.features: list[tuple[int, Any]] = []


def stand_in(row: int) -> int:
    """In a batch or a history, stands for the token that a step in flight draws for the row.

    Only a back end with a `depth` above 1 ever sees one.
    """
    return -1 - row


DRAW = np.dtype(
    [
        ("row", np.int64),
        ("key", np.uint64),  # stands for the seed and the choice
        ("position", np.int64),  # of the token to draw
        ("top_k", np.int64),
        ("prompt_length", np.int64),
        # Ranges of the lists in `Draws`. The history is empty if there are no penalties, and the mask
        # if all tokens are allowed.
        ("bias_start", np.int64),
        ("bias_stop", np.int64),
        ("history_start", np.int64),
        ("history_stop", np.int64),
        ("mask_start", np.int64),
        ("mask_stop", np.int64),
        ("repetition_penalty", np.float64),
        ("frequency_penalty", np.float64),
        ("presence_penalty", np.float64),
        ("temperature", np.float64),
        ("min_p", np.float64),
        ("top_p", np.float64),
    ]
)
LARGEST_LOGIT = 1e30  # penalties saturate here; only a ban makes a logit infinite


@dataclass(frozen=True, slots=True)
class Draws:
    """How to draw a token from each row of logits.

    Top-p needs no sort. Draw from the tokens that are left, by their cumulative weight in the order
    of the vocabulary. If the likelier tokens already fill the nucleus, drop this token and all that
    are no likelier, and draw again. What is accepted is distributed exactly as the nucleus is.
    """

    settings: NDArray[Any]  # of DRAW
    bias_tokens: Indices
    bias_values: NDArray[np.float32]  # minus infinity bans a token
    history: Indices
    # A bit for each token, set if it is allowed, the lowest first. Each mask is a whole number of 16 bits.
    masks: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))


def uniform(key: np.uint64, position: int, attempt: int) -> float:
    """A number in [0, 1) that depends on nothing but its arguments. The mixer is SplitMix64's."""
    counter = (np.uint64(position) << np.uint64(24)) + np.uint64(attempt)
    bits = key + counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53
