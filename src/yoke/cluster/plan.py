"""Divides a model among devices. It is a pure function of the model's shape and the devices' memory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from yoke.config import EngineConfig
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
        columns = (cut(model.mlp_width, weights, ALIGNMENT), cut(model.vocab_size, weights, ALIGNMENT))
        for heads, mlp, vocab in zip(cut(model.heads, weights), *columns, strict=True):
            shards.append(Shard(held, heads, _kv_heads(model, heads), mlp, vocab))
    return Plan(shards, [device.node for device in devices], [device.card for device in devices], members)


def cut(size: int, weights: Sequence[float], unit: int = 1) -> list[Span]:
    """Consecutive ranges that cover `size` in proportion to the weights, and meet at multiples of `unit`."""
    units, sums = -(-size // unit), list(itertools.accumulate(weights))
    stops = [min(size, int(units * partial / sums[-1] + 0.5) * unit) for partial in sums]
    return [Span(start, stop) for start, stop in itertools.pairwise([0, *stops])]


def weight_bytes(config: EngineConfig, model: ModelConfig, shard: Shard) -> int:
    rows = len(shard.layers) * _layer_rows(model, len(shard.heads), len(shard.kv_heads), len(shard.mlp))
    rows += _table_rows(model, len(shard.vocab), shard.layers.start == 0, shard.layers.stop == model.layers)
    return rows * model.width * _number_bytes(config)


def token_bytes(config: EngineConfig, model: ModelConfig, shard: Shard) -> int:
    """Of KV."""
    return 2 * len(shard.layers) * len(shard.kv_heads) * model.head_size * _number_bytes(config)


def _number_bytes(config: EngineConfig) -> int:
    return 4 if config.float32 else 2


def _layer_rows(model: ModelConfig, heads: int, kv_heads: int, mlp: int) -> int:
    """A layer's matrices, in rows of the model's width. Norms and biases are a thousandth of that."""
    return 2 * (heads + kv_heads) * model.head_size + (2 + model.gated_mlp) * mlp


def _table_rows(model: ModelConfig, vocab: int, first: bool, last: bool) -> int:
    """What the ends of a pipeline hold beside their layers."""
    positions = model.max_positions if first and model.rope is None else 0
    return positions + vocab * ((first or last) if model.tied_embeddings else first + last)


def _levelled(memory: Sequence[int]) -> list[int]:
    """Each amount, lowered to the least of its run of near-equal ones."""
    levels, floor = {}, 0
    for amount in sorted(memory):
        floor = floor if amount <= floor * _NEAR else amount
        levels[amount] = max(floor, 1)
    return [levels[amount] for amount in memory]


def _cut_layers(model: ModelConfig, memory: Sequence[int]) -> list[Span]:
    """Each stage has a layer, and each further one goes to the stage that it leaves the least full."""
    stages = range(len(memory))
    layer = _layer_rows(model, model.heads, model.kv_heads, model.mlp_width)
    tables = [_table_rows(model, model.vocab_size, stage == 0, stage == stages[-1]) for stage in stages]
    counts = [1] * len(memory)
    for _ in range(model.layers - len(memory)):
        counts[
            min(stages, key=lambda stage: (tables[stage] + (counts[stage] + 1) * layer) / memory[stage])
        ] += 1
    return cut(model.layers, counts)


def _kv_heads(model: ModelConfig, heads: Span) -> Span:
    """Those that `heads` read. Where a cut falls inside a group, both sides hold its KV head."""
    group = model.heads // model.kv_heads
    first = heads.start // group
    return Span(first, -(-heads.stop // group) if heads else first)
