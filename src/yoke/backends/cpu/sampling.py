"""Draws and scores tokens in a few passes over the logits, with no sort. `Draws` gives the method."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numba
import numpy as np
from llvmlite import ir

from yoke.backends import batch
from yoke.backends.batch import DRAW, LARGEST_LOGIT, Draws, Indices
from yoke.backends.cpu.arena import round_up
from yoke.backends.cpu.jit import Floats, Halves, Ints, as_ints, helper, primitive
from yoke.backends.cpu.simd import (
    LANES,
    LOG2E,
    Vec,
    any_above,
    exp2,
    floats,
    largest,
    leading,
    load,
    maximum,
    splat,
    store,
    total,
    where_above,
)
from yoke.backends.cpu.tape import Buffer, Kernel
from yoke.backends.cpu.team import Team
from yoke.protocol import NONE_ALLOWED, NOT_FINITE
from yoke.sampling import Score

_Setting = Annotated[Any, numba.from_dtype(DRAW)]
_Settings = Annotated[Any, numba.types.CPointer(numba.from_dtype(DRAW))]
_SEGMENT = 256  # weights are summed in float32 only this far, so that small ones are not lost
_uniform = helper(batch.uniform)


def scratch_floats(vocab: int) -> int:
    return 4 * round_up(vocab, _SEGMENT)


def draw_tokens(team: Team, logits: Buffer, draws: Draws) -> Indices:
    tokens = np.empty(len(draws.settings), np.int64)
    team.run(
        draw,
        len(tokens),
        logits=logits.array,
        stride=logits.stride,
        vocab=logits.width,
        settings=draws.settings,
        bias_tokens=draws.bias_tokens,
        bias_values=draws.bias_values,
        history=draws.history,
        masks=draws.masks.view(np.uint16),
        tokens=tokens,
    )
    return tokens


def score_tokens(
    team: Team, logits: Buffer, rows: Sequence[int], tokens: Sequence[int] | Indices, top: int
) -> list[Score]:
    logprobs, standings = np.zeros((len(rows), 1 + top), np.float32), np.zeros((len(rows), 1 + top), np.int64)
    team.run(
        score,
        len(rows),
        logits=logits.array,
        stride=logits.stride,
        vocab=logits.width,
        rows=np.array(rows, np.int64),
        tokens=np.array(tokens, np.int64).clip(0),
        top=top,
        logprobs=logprobs,
        standings=standings,
    )
    return [
        Score(logprob[0], standing[0], standing[1:], logprob[1:])
        for logprob, standing in zip(logprobs.tolist(), standings.tolist(), strict=True)
    ]


@primitive
def _setting(b: Any, settings: _Settings, index: int) -> _Setting:
    return b.gep(settings, [index])  # to Numba, a record is its address


@primitive
def _allowed(b: Any, v: Vec, bits: Halves) -> Vec:
    """`v` in the lanes whose bit is set, and minus infinity in the others."""
    return b.select(b.bitcast(b.load(bits), ir.VectorType(ir.IntType(1), LANES)), v, floats(-math.inf))


@helper
def _copy(logits: Floats, vocab: int, copy: Floats) -> int:
    """Copy the logits, padded to whole segments. Returns that length, or 0 if any is not finite."""
    padded = -(-vocab // _SEGMENT) * _SEGMENT
    whole = vocab // LANES * LANES
    faults = splat(0)
    for i in range(0, whole, LANES):
        v = load(logits + i)
        faults += v - v
        store(copy + i, v)
    for i in range(whole, padded, LANES):
        v = leading(load(logits + whole), vocab - i, 0)
        faults += v - v
        store(copy + i, leading(v, vocab - i, -math.inf))
    return padded if total(faults) == 0 else 0


@helper
def _peak(values: Floats, length: int) -> float:
    top = splat(-math.inf)
    for i in range(0, length, 2 * LANES):
        top = maximum(maximum(load(values + i), load(values + i + LANES)), top)
    return largest(top)


@helper
def _just_below(value: float) -> float:
    return float(np.nextafter(np.float32(value), np.float32(-math.inf)))


@helper
def _sift(values: Floats, heap: Ints, size: int, token: int) -> None:
    """Put `token` in place of the heap's root. The root is the least likely, and the latest of equals."""
    parent = 0
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and _worse(values, heap[child + 1], heap[child]):
            child += 1
        if not _worse(values, heap[child], token):
            break
        heap[parent], parent = heap[child], child
    heap[parent] = token


@helper
def _worse(values: Floats, token: int, other: int) -> bool:
    return bool(values[token] < values[other] or (values[token] == values[other] and token > other))


@helper
def _best(values: Floats, length: int, count: int, heap: Ints) -> None:
    """The `count` likeliest tokens, as a heap. Few vectors hold anything better than its root."""
    values[length] = -math.inf
    for i in range(count):
        heap[i] = length
    for i in range(0, length, LANES):
        if heap[0] == length or any_above(load(values + i), splat(values[heap[0]])):
            for token in range(i, i + LANES):
                if _worse(values, heap[0], token):
                    _sift(values, heap, count, token)


@helper
def _weigh(values: Floats, length: int, peak: float, scale: float, floor: float) -> None:
    """Logits become weights, the greatest of them 1. Those at or below `floor` weigh nothing."""
    for i in range(0, length, LANES):
        v = load(values + i)
        store(values + i, where_above(v, splat(floor), exp2((v - splat(peak)) * splat(scale))))


@helper
def _mass(weights: Floats, length: int, floor: float, segments: Floats) -> float:
    """The sum of the weights above `floor`, in all and by segment."""
    mass = 0.0
    for segment in range(length // _SEGMENT):
        sums = splat(0)
        for i in range(segment * _SEGMENT, (segment + 1) * _SEGMENT, LANES):
            v = load(weights + i)
            sums += where_above(v, splat(floor), v)
        segments[segment] = total(sums)
        mass += segments[segment]
    return mass


@helper
def _pick(weights: Floats, length: int, floor: float, segments: Floats, point: float) -> int:
    """The token at `point` of the cumulative weight. Rounding cannot lead to one that has no weight."""
    chosen, rest = 0, 0.0
    for segment in range(length // _SEGMENT):
        if segments[segment] > 0 and point >= 0:
            chosen, rest = segment, point
            point -= segments[segment]
    token = 0
    for i in range(chosen * _SEGMENT, (chosen + 1) * _SEGMENT):
        if weights[i] > floor and rest >= 0:
            token = i
            rest -= weights[i]
    return token


@helper
def _penalize(values: Floats, setting: _Setting, history: Ints, counts: Ints) -> None:
    length = setting.history_stop - setting.history_start
    for i in range(length):
        counts[history[i]] = 0
    for i in range(setting.prompt_length, length):
        counts[history[i]] += 1
    for i in range(length):
        token = history[i]
        count, value = counts[token], float(values[token])
        if count >= 0 and value > -math.inf:
            value = value / setting.repetition_penalty if value > 0 else value * setting.repetition_penalty
            value -= setting.frequency_penalty * count + setting.presence_penalty * (count > 0)
            values[token] = min(max(value, -LARGEST_LOGIT), LARGEST_LOGIT)
            counts[token] = -1


@Kernel
def draw(
    job: int,
    scratch: Floats,
    logits: Floats,
    stride: int,
    vocab: int,
    settings: _Settings,
    bias_tokens: Ints,
    bias_values: Floats,
    history: Ints,
    masks: Halves,
    tokens: Ints,
) -> None:
    setting, values = _setting(settings, job), scratch
    tokens[job] = NOT_FINITE
    length = _copy(logits + job * stride, vocab, values)
    spare = values + (length + LANES)
    if not length:
        return
    mask = masks + setting.mask_start // 2
    for i in range((setting.mask_stop - setting.mask_start) // 2):
        store(values + i * LANES, _allowed(load(values + i * LANES), mask + i))
    for i in range(setting.bias_start, setting.bias_stop):
        values[bias_tokens[i]] += bias_values[i]
    _penalize(values, setting, history + setting.history_start, as_ints(spare))
    peak = _peak(values, length)
    if peak == -math.inf:
        tokens[job] = NONE_ALLOWED
        return

    if setting.temperature == 0:
        token, runner_up = 0, splat(_just_below(peak))
        while not any_above(load(values + token), runner_up):
            token += LANES
        while values[token] != peak:
            token += 1
        tokens[job] = token
        return

    floor = peak + setting.temperature * math.log(setting.min_p) if setting.min_p > 0 else -math.inf
    if 0 < setting.top_k < vocab:
        _best(values, length, setting.top_k, as_ints(spare))
        floor = max(floor, values[as_ints(spare)[0]])
    _weigh(values, length, peak, max(LOG2E / setting.temperature, 1e-30), _just_below(floor))
    lightest = 0.0
    mass = _mass(values, length, lightest, spare)
    nucleus = setting.top_p * mass
    for attempt in range(vocab):
        token = _pick(
            values, length, lightest, spare, _uniform(setting.key, setting.position, attempt) * mass
        )
        if setting.top_p >= 1:
            break
        lightest = float(values[token])
        mass = _mass(values, length, lightest, spare)
        if mass < nucleus or mass == 0:
            break
    tokens[job] = token


@Kernel
def score(
    job: int,
    scratch: Floats,
    logits: Floats,
    stride: int,
    vocab: int,
    rows: Ints,
    tokens: Ints,
    top: int,
    logprobs: Floats,  # [jobs, 1 + top]: the token's, then the likeliest tokens'
    standings: Ints,  # [jobs, 1 + top]: the token's rank, then the likeliest tokens
) -> None:
    row, values = logits + rows[job] * stride, scratch
    logprob, standing = logprobs + job * (1 + top), standings + job * (1 + top)
    length = _copy(row, vocab, values)
    spare = values + (length + LANES)
    if not length:
        logprob[0] = math.nan
        return
    if top:
        heap = as_ints(spare)
        _best(values, length, top, heap)
        for size in range(top, 0, -1):
            standing[size] = heap[0]
            _sift(values, heap, size - 1, heap[size - 1])
    above, own = splat(0), splat(row[tokens[job]])
    for i in range(0, length, LANES):
        above += where_above(load(values + i), own, splat(1))
    standing[0] = 1 + int(total(above))

    peak = _peak(values, length)
    _weigh(values, length, peak, LOG2E, -math.inf)
    log_total = peak + math.log(_mass(values, length, 0.0, spare))
    logprob[0] = row[tokens[job]] - log_total
    for i in range(1, 1 + top):
        logprob[i] = row[standing[i]] - log_total
