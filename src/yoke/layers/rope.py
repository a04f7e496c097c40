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
    elif rope.rope_type == "yarn":
        kept = _yarn_ramp(rope, head_size)
        frequencies *= kept + (1 - kept) / rope.factor
    sharpening = rope.attention_factor if rope.rope_type == "yarn" else 1
    angles = torch.arange(positions)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(sharpening)


def _yarn_ramp(rope: Rope, head_size: int) -> torch.Tensor:
    """As llama3's, but linear in the index, from the wave that turns `beta_fast` times to `beta_slow`'s."""

    def index(turns: float) -> float:
        wavelength = rope.original_max_position_embeddings / turns
        return head_size / 2 * math.log(wavelength / (2 * math.pi), rope.rope_theta)

    first, last = index(rope.beta_fast), index(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - ((torch.arange(head_size // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
