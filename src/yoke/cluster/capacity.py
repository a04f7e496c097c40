"""What fits in memory: the weights, the KV cache, and with it the context."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from yoke.cluster.footprint import token_bytes, weight_bytes
from yoke.cluster.plan import Device
from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.model_config import ModelConfig
from yoke.protocol import Allocate, Loaded
from yoke.shard import Plan

# A host's memory is shared with other programs, and the prefix cache grows to fill whatever it is given.
_HOST_SHARE = 0.25
_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


class Pool(NamedTuple):
    """Memory that some ranks draw on together: a card's, or a host's."""

    free: int  # bytes, once the weights are in
    token_bytes: list[int]  # of KV, for each of the ranks
    total: int = 0  # of a card


def wanted_context(config: EngineConfig, model: ModelConfig) -> int:
    if config.max_model_len and config.max_model_len > model.max_positions:
        raise StartError(
            f"--max-model-len is {config.max_model_len}, but the model has {model.max_positions} positions."
        )
    return config.max_model_len or model.max_positions


def foresee(config: EngineConfig, model: ModelConfig, plan: Plan, devices: Sequence[Device]) -> list[Pool]:
    """From the model's shape alone. Raises if the weights do not fit."""
    pools = []
    for ranks in plan.sharers():
        memory, total = sum(devices[rank].memory for rank in ranks), devices[ranks[0]].total
        weights = sum(weight_bytes(config, model, plan, rank) for rank in ranks)
        if weights > memory:
            raise StartError(
                f"The weights of rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))} take "
                f"{size_text(weights)}, but only {size_text(memory)} is free there.",
                "gpu-memory-busy" if weights < total * config.gpu_memory_utilization else "weights-oom",
            )
        pools.append(
            Pool(memory - weights, [token_bytes(config, model, plan.shards[rank]) for rank in ranks], total)
        )
    return pools


def measured(plan: Plan, loaded: Sequence[Loaded]) -> list[Pool]:
    """Of the workers that share a memory, the last to load has seen what all of them left."""
    groups = ([loaded[rank] for rank in ranks] for ranks in plan.sharers())
    return [
        Pool(
            min(each.free_bytes for each in group), [each.token_bytes for each in group], group[0].total_bytes
        )
        for group in groups
    ]


def size_cache(config: EngineConfig, model: ModelConfig, pools: Iterable[Pool]) -> Allocate:
    """One request of the full context always fits, which is why every request ends."""
    wanted, size = wanted_context(config, model), config.block_size
    context_blocks = -(-wanted // size)
    pools = [pool for pool in pools if any(pool.token_bytes)]
    room = min(pool.free // (sum(pool.token_bytes) * size) for pool in pools)

    if config.num_gpu_blocks_override:
        blocks, remedy = config.num_gpu_blocks_override, "raise --num-gpu-blocks-override"
    elif config.kv_cache_memory_bytes:
        blocks = config.kv_cache_memory_bytes // (max(max(pool.token_bytes) for pool in pools) * size)
        remedy = "raise --kv-cache-memory-bytes"
    else:
        offered = min(_offered_blocks(config, pool, context_blocks) for pool in pools)
        blocks = min(offered, context_blocks * config.max_num_seqs)
        remedy = "free some memory or raise --gpu-memory-utilization"

    tokens = blocks * size
    if blocks > room:
        raise StartError(f"The KV cache is set to {tokens} tokens, but free memory holds {room * size}.")
    if blocks < 1:
        raise StartError(
            f"The KV cache has no room for a block of {size} tokens: {remedy}.", "kv-cache-too-small"
        )
    if config.max_model_len and tokens < wanted:
        raise StartError(
            f"--max-model-len is {wanted}, but the KV cache holds {tokens} tokens. Lower it, or {remedy}.",
            "kv-cache-too-small",
        )
    return Allocate(blocks, min(wanted, tokens))


def size_text(size: float) -> str:
    unit, scale = next((unit, scale) for unit, scale in _UNITS if size >= scale or scale == 2**10)
    return f"{size / scale:.1f} {unit}"


def _offered_blocks(config: EngineConfig, pool: Pool, context_blocks: int) -> int:
    """A card is filled up to its ceiling. A host gives its share, or more if the context needs it."""
    block_bytes, ceiling = sum(pool.token_bytes) * config.block_size, config.gpu_memory_utilization
    if pool.total:
        return int(pool.free - (1 - ceiling) * pool.total) // block_bytes
    usual = max(int(pool.free * _HOST_SHARE) // block_bytes, context_blocks)
    return min(usual, int(pool.free * ceiling) // block_bytes)
