"""Draws and scores tokens with no sort. `Draws` gives the method.

The vocabulary is cut into parts. One pass, with a program for each part of each row, adjusts the logits
and sums up every part. A greedy or plain draw then reads only those summaries and one part. Top-k,
top-p and min-p take a few more passes, by one program a row, over logits that are in the cache by then.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from yoke.backends.batch import DRAW, LARGEST_LOGIT, Draws
from yoke.backends.cuda.card import Card
from yoke.backends.cuda.rowwise import resolve
from yoke.protocol import NONE_ALLOWED, NOT_FINITE

_PART = tl.constexpr(4096)
_MOST_PARTS = tl.constexpr(256)
LARGEST_VOCAB = _PART.value * _MOST_PARTS.value

_IN_PROMPT = tl.constexpr(1 << 30)  # in a token's tally, above its count in the output
_LARGEST_LOGIT = tl.constexpr(LARGEST_LOGIT)
_NOT_FINITE, _NONE_ALLOWED = tl.constexpr(NOT_FINITE), tl.constexpr(NONE_ALLOWED)
_INFINITY = tl.constexpr(math.inf)

# Kernels read a record of DRAW as words of 64 bits.
_NAMES = DRAW.names or ()
_WORDS = tl.constexpr(len(_NAMES))
_KEY, _POSITION, _PROMPT_LENGTH = (
    tl.constexpr(_NAMES.index(name)) for name in ("key", "position", "prompt_length")
)
_BIAS_START, _BIAS_STOP, _HISTORY_START, _HISTORY_STOP = (
    tl.constexpr(_NAMES.index(name)) for name in ("bias_start", "bias_stop", "history_start", "history_stop")
)
_MASK_START, _MASK_STOP = (tl.constexpr(_NAMES.index(name)) for name in ("mask_start", "mask_stop"))
_REPETITION, _FREQUENCY, _PRESENCE = (
    tl.constexpr(_NAMES.index(f"{name}_penalty")) for name in ("repetition", "frequency", "presence")
)
_TEMPERATURE, _MIN_P, _TOP_K, _TOP_P = (
    tl.constexpr(_NAMES.index(name)) for name in ("temperature", "min_p", "top_k", "top_p")
)


def upload_settings(card: Card, draws: Draws) -> tuple[Tensor, Tensor]:
    """The settings as the kernels read them, and the row of each."""
    settings = card.upload(draws.settings.view(np.int64).reshape(-1, len(_NAMES)))
    return settings, settings[:, _NAMES.index("row")]


def draw(card: Card, logits: Tensor, settings: Tensor, draws: Draws, drawn: Tensor) -> Tensor:
    """A token for each row of `logits`. `drawn` has the tokens that the history's stand-ins mean."""
    rows, vocab = logits.shape
    parts = math.ceil(vocab / _PART.value)
    values = logits.new_empty(rows, parts * _PART.value, dtype=torch.float32)
    tallies = values.view(torch.int32)  # read only for rows that have a history
    if len(draws.bias_tokens) or len(draws.history):
        tallies = torch.zeros_like(tallies)
        lists = (card.upload(each) for each in (draws.bias_tokens, draws.bias_values, draws.history))
        _tally[(rows,)](settings, *lists, drawn, values.zero_(), tallies, values.shape[1])
    masks = card.upload(draws.masks) if len(draws.masks) else values.view(torch.uint8)  # likewise
    summaries = values.new_empty(rows, parts, 4)
    tokens = settings.new_empty(rows)
    _adjust[rows, parts](logits, settings, tallies, masks, values, summaries, vocab, num_warps=8)
    _draw[(rows,)](values, settings, summaries, tokens, parts, num_warps=16)
    return tokens


def score(logits: Tensor, rows: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Two of [rows, 1 + top]: the token's logprob and its rank, then the likeliest's logprobs and ids."""
    own, totals = (logits.new_empty(len(rows), 1, dtype=torch.float32) for _ in range(2))
    ranks = rows.new_empty(len(rows), 1)
    _score[(len(rows),)](logits, rows, tokens, own, totals, ranks, logits.shape[1], num_warps=16)
    if top:
        best = logits.index_select(0, rows).topk(top)  # a selection, after which only the `top` are sorted
        own, ranks = torch.cat([own, best.values.float()], 1), torch.cat([ranks, best.indices], 1)
    return own - totals, ranks


@triton.jit
def _real(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def _narrow(value: tl.tensor) -> tl.tensor:
    """To float32, short of infinity."""
    return tl.minimum(value.to(tl.float32), 1e38)


@triton.jit
def _sharpness(setting: tl.tensor) -> tl.tensor:
    """1 / temperature, and never 0, which would turn a ban into NaN."""
    return tl.maximum(_narrow(1 / _real(setting + _TEMPERATURE)), 1e-30)


@triton.jit
def _order(value: tl.tensor) -> tl.tensor:
    """An integer that compares as the float does, so that there is a next value and a middle one."""
    bits = value.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _uniform(key: tl.tensor, position: tl.tensor, attempt: tl.tensor) -> tl.tensor:
    """`batch.uniform`, rounded to float32."""
    counter = ((position << 24) + attempt).to(tl.uint64)
    bits = key.to(tl.uint64) + counter * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return ((bits ^ (bits >> 31)) >> 11).to(tl.float32) * 2.0**-53


@triton.jit(do_not_specialize_on_alignment=["bias_tokens", "bias_values", "history"])
def _tally(
    settings: tl.tensor,
    bias_tokens: tl.tensor,
    bias_values: tl.tensor,
    history: tl.tensor,
    drawn: tl.tensor,
    biases: tl.tensor,
    tallies: tl.tensor,
    stride: tl.tensor,
) -> None:
    """Spread a row's lists over the vocabulary. A token may be listed many times."""
    setting = settings + tl.program_id(0) * _WORDS
    row = tl.program_id(0).to(tl.int64) * stride
    stop = tl.load(setting + _BIAS_STOP)
    for base in range(tl.load(setting + _BIAS_START), stop, 512):
        index = base + tl.arange(0, 512)
        token, bias = (
            tl.load(bias_tokens + index, index < stop, 0),
            tl.load(bias_values + index, index < stop),
        )
        tl.atomic_add(biases + row + token, bias, index < stop, sem="relaxed")
    start, stop = tl.load(setting + _HISTORY_START), tl.load(setting + _HISTORY_STOP)
    output = start + tl.load(setting + _PROMPT_LENGTH)
    for base in range(start, stop, 512):
        index = base + tl.arange(0, 512)
        tally = tallies + row + resolve(tl.load(history + index, index < stop, 0), drawn)
        tl.atomic_or(tally, _IN_PROMPT, (index < stop) & (index < output), sem="relaxed")
        tl.atomic_add(tally, 1, (index < stop) & (index >= output), sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["masks"])
def _adjust(
    logits: tl.tensor,
    settings: tl.tensor,
    tallies: tl.tensor,
    masks: tl.tensor,
    values: tl.tensor,  # holds the biases before, and the adjusted logits after
    summaries: tl.tensor,  # for each part: its peak, its mass below that, the peak's token, its faults
    vocab: tl.tensor,
) -> None:
    row, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    setting = settings + row * _WORDS
    token = part * _PART + tl.arange(0, _PART)
    place = row * parts * _PART + token
    value = tl.load(logits + row * vocab + token, token < vocab, 0.0).to(tl.float32)
    finite = tl.abs(value) < _INFINITY
    value = tl.where(finite & (token < vocab), value, -_INFINITY)
    if tl.load(setting + _MASK_STOP) > tl.load(setting + _MASK_START):
        bits = tl.load(masks + tl.load(setting + _MASK_START) + (token >> 3), token < vocab, 0).to(tl.int32)
        value = tl.where(((bits >> (token & 7)) & 1) != 0, value, -_INFINITY)
    biased = tl.load(setting + _BIAS_STOP) > tl.load(setting + _BIAS_START)
    value += tl.load(values + place, token < tl.where(biased, vocab, 0), 0.0)
    if tl.load(setting + _HISTORY_STOP) > tl.load(setting + _HISTORY_START):
        tally = tl.load(tallies + place)
        count = (tally & (_IN_PROMPT - 1)).to(tl.float32)
        repetition = _real(setting + _REPETITION)
        factor = tl.where(value > 0, _narrow(1 / repetition), _narrow(repetition))
        penalized = value * factor - count * _narrow(_real(setting + _FREQUENCY))
        penalized -= tl.minimum(count, 1.0) * _narrow(_real(setting + _PRESENCE))
        saturated = tl.minimum(tl.maximum(penalized, -_LARGEST_LOGIT), _LARGEST_LOGIT)
        value = tl.where((tally != 0) & (value > -_INFINITY), saturated, value)
    tl.store(values + place, value)

    peak = tl.max(value, 0)
    weight = tl.where(value > -_INFINITY, tl.exp((value - peak) * _sharpness(setting)), 0.0)
    summary = summaries + (row * parts + part) * 4
    tl.store(summary, peak)
    tl.store(summary + 1, tl.sum(weight, 0))
    tl.store(summary + 2, tl.min(tl.where(value == peak, token, vocab), 0).to(tl.float32))
    tl.store(summary + 3, tl.sum(tl.where(finite, 0.0, 1.0), 0))


@triton.jit
def _weights(row: tl.tuple, part: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Of a part's tokens, the row's greatest being 1. Those whose order is below `floor` weigh nothing."""
    values, _, peak, sharpness = row
    value = tl.load(values + part * _PART + tl.arange(0, _PART))
    return tl.where(_order(value) >= floor, tl.exp((value - peak) * sharpness), 0.0)


@triton.jit
def _masses(row: tl.tuple, floor: tl.tensor) -> tl.tensor:
    masses = tl.full([_MOST_PARTS], 0, tl.float32)
    for part in range(row[1]):
        masses = tl.where(tl.arange(0, _MOST_PARTS) == part, tl.sum(_weights(row, part, floor), 0), masses)
    return masses


@triton.jit
def _pick(weights: tl.tensor, point: tl.tensor) -> tl.tuple:
    """The index at `point` of the cumulative weight, and how far into it the point lies.

    Rounding cannot lead to an index that has no weight.
    """
    index = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, index, 0), 0)
    chosen = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > point), index, last), 0)
    return chosen, point - tl.sum(tl.where(index < chosen, weights, 0.0), 0)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low >> 1) + (high >> 1) + (low & high & 1)


@triton.jit
def _kth_largest(values: tl.tensor, parts: tl.tensor, peak: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Its order, by narrowing a range: k values are at least `low`, and fewer than k are above `high`."""
    lanes = tl.arange(0, _PART)
    best = tl.full([_PART], -_INFINITY, tl.float32)
    for part in range(parts):
        best = tl.maximum(best, tl.load(values + part * _PART + lanes))
    # The k-th of the lanes' peaks is found in registers, and is the answer unless a lane has two of the k.
    low, high = _order(tl.full([], -_INFINITY, tl.float32)), _order(peak)
    while low < high:
        pivot = _middle(low, high)
        enough = tl.sum((_order(best) > pivot).to(tl.int32), 0) >= k
        low, high = tl.where(enough, pivot + 1, low), tl.where(enough, high, pivot)

    high, passes = _order(peak), 0
    while low < high:
        pivot = tl.where(passes < 3, low, _middle(low, high))  # try the next few values before bisecting
        above = tl.full([_PART], 0, tl.int32)
        nearest = tl.full([_PART], 0x7FFFFFFF, tl.int32)
        for part in range(parts):
            order = _order(tl.load(values + part * _PART + lanes))
            above += (order > pivot).to(tl.int32)
            nearest = tl.where(order > pivot, tl.minimum(nearest, order), nearest)
        enough = tl.sum(above, 0) >= k
        low, high = tl.where(enough, tl.min(nearest, 0), low), tl.where(enough, high, pivot)
        passes += 1
    return low


@triton.jit(do_not_specialize=["parts"])
def _draw(
    values: tl.tensor, settings: tl.tensor, summaries: tl.tensor, tokens: tl.tensor, parts: tl.tensor
) -> None:
    index = tl.program_id(0).to(tl.int64)
    setting = settings + index * _WORDS
    values += index * parts * _PART
    held = tl.arange(0, _MOST_PARTS) < parts
    summary = summaries + (index * parts + tl.arange(0, _MOST_PARTS)) * 4
    peaks = tl.load(summary, held, -_INFINITY)
    peak = tl.max(peaks, 0)
    faulty = tl.sum(tl.load(summary + 3, held, 0.0), 0) > 0
    if faulty | (peak == -_INFINITY):
        tl.store(tokens + index, tl.where(faulty, _NOT_FINITE, _NONE_ALLOWED))
        return
    token = tl.min(tl.load(summary + 2, held & (peaks == peak), _INFINITY), 0).to(tl.int32)
    if _real(setting + _TEMPERATURE) > 0:
        sharpness = _sharpness(setting)
        row = (values, parts, peak, sharpness)
        min_p, top_k = _real(setting + _MIN_P).to(tl.float32), tl.load(setting + _TOP_K)
        top_p = _real(setting + _TOP_P).to(tl.float32)
        floor = _order(peak + tl.log(min_p) / sharpness)
        if top_k > 0:
            floor = tl.maximum(floor, _kth_largest(values, parts, peak, top_k))
        floor = tl.minimum(floor, _order(peak))  # whatever the rounding, the likeliest token stays
        masses = tl.load(summary + 1, held, 0.0) * tl.exp((peaks - peak) * sharpness)
        if (min_p > 0) | (top_k > 0):
            masses = _masses(row, floor)
        mass = tl.sum(masses, 0)
        nucleus = top_p * mass
        attempt = 0
        while mass > 0:
            point = _uniform(tl.load(setting + _KEY), tl.load(setting + _POSITION), attempt) * mass
            part, rest = _pick(masses, point)
            token = part * _PART + _pick(_weights(row, part, floor), rest)[0]
            mass = 0.0
            if top_p < 1:
                floor = _order(tl.load(values + token)) + 1
                masses = _masses(row, floor)
                likelier = tl.sum(masses, 0)
                mass = tl.where(likelier < nucleus, 0.0, likelier)
            attempt += 1
    tl.store(tokens + index, token)


@triton.jit
def _score(
    logits: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    owns: tl.tensor,
    totals: tl.tensor,  # the log of the sum of exponentials, or NaN if a logit is not finite
    ranks: tl.tensor,
    vocab: tl.tensor,
) -> None:
    index = tl.program_id(0)
    row = logits + tl.load(rows + index) * vocab
    own = tl.load(row + tl.maximum(tl.load(tokens + index), 0)).to(tl.float32)
    peaks = tl.full([_PART], -_LARGEST_LOGIT, tl.float32)
    sums = tl.full([_PART], 0, tl.float32)
    above = tl.full([_PART], 0, tl.int32)
    for base in range(0, vocab, _PART):
        token = base + tl.arange(0, _PART)
        value = tl.load(row + token, token < vocab, -_INFINITY).to(tl.float32)
        higher = tl.maximum(peaks, value)
        sums = sums * tl.exp(peaks - higher) + tl.exp(value - higher)
        sums += tl.where(token < vocab, value * 0.0, 0.0)  # NaN, unless the value is finite
        above += (value > own).to(tl.int32)
        peaks = higher
    peak = tl.max(peaks, 0)
    tl.store(owns + index, own)
    tl.store(totals + index, peak + tl.log(tl.sum(sums * tl.exp(peaks - peak), 0)))
    tl.store(ranks + index, 1 + tl.sum(above, 0))
