"""Sizes the KV cache, and the context with it."""

from collections.abc import Sequence

from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.model_config import ModelConfig

# Host memory is shared with other programs, and the prefix cache grows to fill whatever it is given.
_USUAL_SHARE = 0.25


def check_context(config: EngineConfig, model: ModelConfig) -> int:
    """The context that is wanted, if memory allows."""
    if config.max_model_len and config.max_model_len > model.max_positions:
        raise StartError(
            f"--max-model-len is {config.max_model_len}, but the model has {model.max_positions} positions."
        )
    return config.max_model_len or model.max_positions


def size_cache(
    config: EngineConfig, model: ModelConfig, devices: Sequence[tuple[int, int]]
) -> tuple[int, int]:
    """The number of blocks and the context, given each device's free bytes and its KV bytes a token.

    One request of the full context always fits, which is why every request ends.
    """
    wanted = check_context(config, model)
    context_blocks = -(-wanted // config.block_size)
    costs = [(free, token_bytes * config.block_size) for free, token_bytes in devices if token_bytes]
    room = min(free // block_bytes for free, block_bytes in costs)

    if config.num_gpu_blocks_override:
        blocks, remedy = config.num_gpu_blocks_override, "raise --num-gpu-blocks-override"
    elif config.kv_cache_memory_bytes:
        blocks = config.kv_cache_memory_bytes // max(block_bytes for _, block_bytes in costs)
        remedy = "raise --kv-cache-memory-bytes"
    else:
        usual = max(int(room * _USUAL_SHARE), context_blocks)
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
    return blocks, min(wanted, tokens)
