"""What fits in memory: the weights, the KV cache, and with it the context."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from yoke.cluster.plan import Device, token_bytes, weight_bytes
from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.model_config import ModelConfig
from yoke.protocol import Allocate
from yoke.shard import Plan

# Host memory is shared with other programs, and the prefix cache grows to fill whatever it is given.
HOST_SHARE = 0.25


class Pool(NamedTuple):
    """Memory that some ranks draw on together, as the workers of one host do."""

    free: int  # bytes, once the weights are in
    token_bytes: list[int]  # of KV, for each of the ranks


def wanted_context(config: EngineConfig, model: ModelConfig) -> int:
    if config.max_model_len and config.max_model_len > model.max_positions:
        raise StartError(
            f"--max-model-len is {config.max_model_len}, but the model has {model.max_positions} positions."
        )
    return config.max_model_len or model.max_positions


def foresee(config: EngineConfig, model: ModelConfig, plan: Plan, devices: Sequence[Device]) -> list[Pool]:
    """Each node's memory, from the model's shape alone. Raises if the weights do not fit."""
    pools = []
    for node in dict.fromkeys(plan.nodes):
        ranks = plan.ranks_on(node)
        memory = sum(devices[rank].memory for rank in ranks)
        weights = sum(weight_bytes(config, model, plan.shards[rank]) for rank in ranks)
        if weights > memory:
            raise StartError(
                f"The weights of rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))} take "
                f"{size_text(weights)}, but only {size_text(memory)} is free there. Add devices or memory."
            )
        pools.append(
            Pool(memory - weights, [token_bytes(config, model, plan.shards[rank]) for rank in ranks])
        )
    return pools


def size_cache(config: EngineConfig, model: ModelConfig, pools: Iterable[Pool], share: float) -> Allocate:
    """The cache takes `share` of what is free, or more if one request of the full context needs it.

    Such a request always fits, which is why every request ends.
    """
    wanted = wanted_context(config, model)
    context_blocks = -(-wanted // config.block_size)
    pools = [pool for pool in pools if any(pool.token_bytes)]
    room = min(pool.free // (sum(pool.token_bytes) * config.block_size) for pool in pools)

    if config.num_gpu_blocks_override:
        blocks, remedy = config.num_gpu_blocks_override, "raise --num-gpu-blocks-override"
    elif config.kv_cache_memory_bytes:
        blocks = config.kv_cache_memory_bytes // (
            max(max(pool.token_bytes) for pool in pools) * config.block_size
        )
        remedy = "raise --kv-cache-memory-bytes"
    else:
        usual = max(int(room * share), context_blocks)
        blocks = min(usual, int(room * config.gpu_memory_utilization), context_blocks * config.max_num_seqs)
        remedy = "free some memory or raise --gpu-memory-utilization"

    tokens = blocks * config.block_size
    if blocks > room:
        raise StartError(
            f"The KV cache is set to {tokens} tokens, but free memory holds {room * config.block_size}."
        )
    if not blocks:
        raise StartError(f"The KV cache has no room for one block of {config.block_size} tokens: {remedy}.")
    if config.max_model_len and tokens < wanted:
        raise StartError(
            f"--max-model-len is {wanted}, but the KV cache holds {tokens} tokens. Lower it, or {remedy}."
        )
    return Allocate(blocks, min(wanted, tokens))


def size_text(size: float) -> str:
    unit, scale = next((unit, scale) for unit, scale in _UNITS if size >= scale or scale == 2**10)
    return f"{size / scale:.1f} {unit}"


_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
