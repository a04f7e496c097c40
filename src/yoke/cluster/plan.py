"""Divides a model among devices. It is a pure function of the model's shape and the devices' memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from yoke.cluster.footprint import Footprint
from yoke.errors import StartError
from yoke.model_config import ModelConfig
from yoke.shard import Plan, Shard, Span

ALIGNMENT = 64  # of MLP columns and of the vocabulary: the widest tile of any kernel
_NEAR = 1.15  # devices whose memory is within this ratio get equal shards


@dataclass(frozen=True)
class Device:
    node: int
    memory: int  # free bytes
    card: int | None = None  # among its node's; None on the CPU
    total: int = 0  # the card's bytes


def make_plan(
    model: ModelConfig, devices: Sequence[Device], stages: int, shares: Sequence[float] | None = None
) -> Plan:
    """Devices take the ranks in order. `shares` divides each stage's layers, in place of the memory."""
    if stages > model.layers:
        raise StartError(f"-pp is {stages}, but the model has only {model.layers} layers.")
    memory = _levelled([device.memory for device in devices])
    members = cut(len(devices), [1] * stages)
    layers = _cut_layers(model, [sum(memory[ranks.start : ranks.stop]) for ranks in members])
    shards = []
    for ranks, held in zip(members, layers, strict=True):
        weights = shares or memory[ranks.start : ranks.stop]
        shards += _cut_stage(model, held, weights)
    return Plan(shards, [device.node for device in devices], [device.card for device in devices], members)


def cut(size: int, weights: Sequence[float], unit: int = 1) -> list[Span]:
    """Consecutive ranges that cover `size` in proportion to the weights, and meet at multiples of `unit`."""
    units, sums = -(-size // unit), list(itertools.accumulate(weights))
    stops = [min(size, int(units * partial / sums[-1] + 0.5) * unit) for partial in sums]
    return [Span(start, stop) for start, stop in itertools.pairwise([0, *stops])]


def _cut_stage(model: ModelConfig, layers: Span, weights: Sequence[float]) -> list[Shard]:
    cuts = zip(
        cut(model.heads, weights),
        cut(model.mlp_width, weights, _mlp_unit(model, len(weights))),
        cut(model.vocab_size, weights, ALIGNMENT),
        cut(model.moe.experts if model.moe else 0, weights),
        strict=True,
    )
    return [Shard(layers, heads, _kv_heads(model, heads), *others) for heads, *others in cuts]


def _levelled(memory: Sequence[int]) -> list[int]:
    """Each amount, lowered to the least of its run of near-equal ones."""
    levels, floor = {}, 0
    for amount in sorted(memory):
        floor = floor if amount <= floor * _NEAR else amount
        levels[amount] = max(floor, 1)
    return [levels[amount] for amount in memory]


def _cut_layers(model: ModelConfig, memory: Sequence[int]) -> list[Span]:
    """Each stage has a layer. The fullest stage is as empty as it can be, then the next, and so on."""
    sizes = Footprint(model, _cut_stage(model, Span(0, model.layers), [1])[0])
    sums, spare = (
        [0.0, *itertools.accumulate(map(sizes.layer, range(model.layers)))],
        model.layers - len(memory),
    )
    # For each count of layers, the best way for the stages so far to hold them: their fills, and their spans.
    best: dict[int, tuple[list[float], list[Span]]] = {0: ([], [])}
    for stage, room in enumerate(memory):
        ends = sizes.ends(first=stage == 0, last=stage == len(memory) - 1, sees=stage == 0)
        before, best = best, {}
        for stop in range(stage + 1, stage + spare + 2):
            options = (
                (
                    sorted([*fills, (ends + sums[stop] - sums[start]) / room], reverse=True),
                    [*spans, Span(start, stop)],
                )
                for start, (fills, spans) in reversed(before.items())
                if start < stop
            )
            best[stop] = min(options, key=lambda option: option[0])
    return best[model.layers][1]


def _mlp_unit(model: ModelConfig, ranks: int) -> int:
    """A cut inside a quantization group costs padding, so cuts avoid that if there are groups enough."""
    schemes = model.quantization.schemes() if model.quantization else []
    unit = math.lcm(ALIGNMENT, *(scheme.group for scheme in schemes if scheme.group))
    return unit if unit * ranks <= model.mlp_width else ALIGNMENT


def _kv_heads(model: ModelConfig, heads: Span) -> Span:
    """Those that `heads` read. Where a cut falls inside a group, both sides hold its KV head."""
    group = model.heads // model.kv_heads
    first = heads.start // group
    return Span(first, -(-heads.stop // group) if heads else first)
