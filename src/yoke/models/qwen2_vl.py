"""Qwen2-VL and Qwen2.5-VL: Qwen2, and an encoder that makes a token of each square of patches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from yoke.image import Image
from yoke.layers.context import Context
from yoke.layers.decoder import Blueprint, Progress
from yoke.layers.vision import ACTIVATIONS, Convolution, Dense, Windows, attend, norm, rotate, slices
from yoke.model_config import Vision
from yoke.models import llama


def _norm(context: Context, vision: Vision, name: str) -> Callable[[Tensor], Tensor]:
    return norm(context, name, vision.width, 1e-6, rms=vision.gated_mlp)


class Block:
    def __init__(self, context: Context, vision: Vision, name: str) -> None:
        *ups, down = ("gate_proj", "up_proj", "down_proj") if vision.gated_mlp else ("fc1", "fc2")
        self.attention_norm = _norm(context, vision, f"{name}.norm1")
        self.qkv = Dense(context, vision.width, 3 * vision.width, f"{name}.attn.qkv")
        self.output = Dense(context, vision.width, vision.width, f"{name}.attn.proj")
        self.mlp_norm = _norm(context, vision, f"{name}.norm2")
        self.up = Dense(context, vision.width, vision.mlp_width, *(f"{name}.mlp.{up}" for up in ups))
        self.down = Dense(context, vision.mlp_width, vision.width, f"{name}.mlp.{down}")
        self.activation, self.gated = ACTIVATIONS[vision.activation], vision.gated_mlp

    def __call__(self, x: Tensor, qkv: Tensor, turns: Tensor, windows: Sequence[Windows]) -> None:
        """Changes `x` in place. `qkv` is scratch, [3, heads, patches, D]."""
        for rows in slices(x):
            y = self.qkv(self.attention_norm(x[rows])).unflatten(1, (*qkv.shape[:2], -1)).movedim(0, 2)
            qkv[:2, :, rows], qkv[2, :, rows] = rotate(y[:2], turns[rows]), y[2]
        for rows, attended in attend(qkv, windows):
            x[rows] += self.output(attended)
        for rows in slices(x):
            y = self.up(self.mlp_norm(x[rows]))
            if self.gated:
                gates, values = y.chunk(2, dim=1)
                x[rows] += self.down(self.activation(gates).mul_(values))
            else:
                x[rows] += self.down(self.activation(y))


class Encoder:
    """The patches of a token are consecutive rows, and so are the tokens of a window."""

    def __init__(self, context: Context, vision: Vision, name: str, progress: Progress) -> None:
        self.vision, self.device, self.dtype = vision, context.backend.device, context.backend.dtype
        kernel, merged = (
            (3, vision.frames, vision.patch_size, vision.patch_size),
            vision.width * vision.merge_size**2,
        )
        self.embedding = Convolution(context, kernel, vision.width, f"{name}.patch_embed.proj")
        self.blocks = []
        for index in range(vision.layers):
            self.blocks.append(Block(context, vision, f"{name}.blocks.{index}"))
            progress()
        self.norm = _norm(context, vision, f"{name}.merger.ln_q")
        self.up = Dense(context, merged, merged, f"{name}.merger.mlp.0")
        self.down = Dense(context, merged, vision.output_width, f"{name}.merger.mlp.2")

    def __call__(self, image: Image) -> Tensor:
        vision = self.vision
        order, windows = self._arrange(image)
        x, turns = self._embed(image, order), self._turns(image, order)
        qkv = x.new_empty(3, vision.heads, len(x), vision.width // vision.heads, dtype=self.dtype)
        for index, block in enumerate(self.blocks):
            block(x, qkv, turns, [Windows(0, 1, len(x))] if index in vision.whole_layers else windows)
        del qkv
        tokens = x.view(len(order), -1, vision.width)
        features = x.new_empty(len(order), vision.output_width, dtype=self.dtype)
        for rows in slices(tokens):
            features[order[rows]] = self.down(
                ACTIVATIONS["gelu"](self.up(self.norm(tokens[rows]).flatten(1)))
            )
        return features

    def _arrange(self, image: Image) -> tuple[Tensor, list[Windows]]:
        """The tokens, window by window. Windows at the edges are smaller, and those of a size go together."""
        side = self.vision.window or max(image.rows, image.columns)
        grid = torch.arange(image.rows * image.columns).view(image.rows, image.columns)
        squares = sorted(
            (square.flatten() for band in grid.split(side) for square in band.split(side, 1)), key=len
        )
        runs, start = [], 0
        for tokens, alike in groupby(squares, len):
            runs.append(Windows(start, len(list(alike)), tokens * self.vision.merge_size**2))
            start += runs[-1].number * runs[-1].size
        return torch.cat(squares).to(self.device), runs

    def _embed(self, image: Image, order: Tensor) -> Tensor:
        vision, merge, side = self.vision, self.vision.merge_size, self.vision.patch_size
        pixels = torch.tensor(np.frombuffer(image.pixels, np.uint8), device=self.device)
        pixels = pixels.view(image.rows, merge, side, image.columns, merge, side, 3).permute(
            0, 3, 1, 4, 6, 2, 5
        )
        patches = pixels.flatten(0, 1)[order].reshape(-1, 3, 1, side * side)
        mean, std = torch.tensor([vision.mean, vision.std], device=self.device)[:, :, None, None]
        x = torch.empty(len(patches), vision.width, device=self.device)
        for rows in slices(x):
            normalized = (patches[rows] * vision.rescale - mean) / std
            x[rows] = self.embedding(normalized.expand(-1, -1, vision.frames, -1).flatten(1))
        return x

    def _turns(self, image: Image, order: Tensor) -> Tensor:
        """[patches, D / 2]: half of RoPE's frequencies turn by a patch's row, and half by its column."""
        merge, count = self.vision.merge_size, self.vision.width // self.vision.heads // 4
        arange = partial(torch.arange, device=self.device)
        corners = merge * torch.stack([order // image.columns, order % image.columns], dim=1)
        places = corners[:, None] + torch.cartesian_prod(arange(merge), arange(merge))
        angles = places.view(-1, 2, 1) / self.vision.rope_theta ** (arange(count) / count)
        return torch.complex(angles.cos(), angles.sin()).flatten(1)


def blueprint(context: Context) -> Blueprint:
    checkpoint, vision = context.checkpoint, context.config.vision
    text = llama.blueprint(
        context, "model.language_model" if "model.language_model.norm.weight" in checkpoint else "model"
    )
    if vision is None:
        checkpoint.ignore_under("visual.", "model.visual.")
        return text
    name = "model.visual" if "model.visual.merger.ln_q.weight" in checkpoint else "visual"
    return replace(text, encoder=partial(Encoder, context, vision, name))
