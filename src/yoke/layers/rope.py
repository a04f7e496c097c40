"""The angles of rotary position embedding."""

import math

import torch

from yoke.model_config import Rope


def rotation_table(rope: Rope, head_size: int, positions: int) -> torch.Tensor:
    """[positions, head_size]: the cosines, then the sines. In float32, as the models were trained."""
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, head_size, 2) / head_size)
    if rope.rope_type == "linear":
        frequencies /= rope.factor
    elif rope.rope_type == "llama3":
        # Waves that turn often in the trained context stay, slow ones stretch, and a ramp joins them.
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequencies *= kept + (1 - kept) / rope.factor
    angles = torch.arange(positions)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)
