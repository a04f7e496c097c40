"""Draws and scores one row of logits at a time, in float64."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yoke.backends.batch import LARGEST_LOGIT, Draws, uniform
from yoke.protocol import NONE_ALLOWED, NOT_FINITE
from yoke.sampling import Score


def draw(logits: Tensor, setting: Any, draws: Draws) -> int:
    if not logits.isfinite().all():
        return NOT_FINITE
    logits = _adjust(logits.double(), setting, draws)
    if logits.max() == -math.inf:
        return NONE_ALLOWED
    if setting["temperature"] == 0:
        return int(logits.argmax())

    weights = ((logits - logits.max()) / setting["temperature"]).exp()
    weights[weights < setting["min_p"]] = 0
    if setting["top_k"]:
        weights[logits < logits.topk(setting["top_k"]).values[-1]] = 0
    nucleus = setting["top_p"] * weights.sum()
    for attempt in itertools.count():
        cumulative = weights.cumsum(0)
        point = uniform(setting["key"], setting["position"], attempt) * cumulative[-1]
        token = int(torch.searchsorted(cumulative, point, right=True))
        weights[weights <= weights[token]] = 0
        if weights.sum() < nucleus or not weights.any():
            break
    return token


def _adjust(logits: Tensor, setting: Any, draws: Draws) -> Tensor:
    if len(mask := draws.masks[setting["mask_start"] : setting["mask_stop"]]):
        logits[np.unpackbits(mask, count=len(logits), bitorder="little") == 0] = -math.inf
    biased = slice(setting["bias_start"], setting["bias_stop"])
    logits.index_add_(
        0, torch.tensor(draws.bias_tokens[biased]), torch.tensor(draws.bias_values[biased]).double()
    )
    history = torch.tensor(draws.history[setting["history_start"] : setting["history_stop"]])
    seen = (history.bincount(minlength=len(logits)) > 0) & logits.isfinite()
    counts = history[setting["prompt_length"] :].bincount(minlength=len(logits))
    penalized = torch.where(
        logits > 0, logits / setting["repetition_penalty"], logits * setting["repetition_penalty"]
    )
    penalized -= setting["frequency_penalty"] * counts + setting["presence_penalty"] * (counts > 0)
    return torch.where(seen, penalized.clamp(-LARGEST_LOGIT, LARGEST_LOGIT), logits)


def score(logits: Tensor, token: int, top: int) -> Score:
    logprobs = logits.log_softmax(0)
    best = logprobs.topk(top)
    rank = int((logits > logits[token]).sum()) + 1
    return Score(float(logprobs[token]), rank, best.indices.tolist(), best.values.tolist())
