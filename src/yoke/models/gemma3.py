"""Gemma 3's language model: Llama's parts, with a norm after each as well as before it."""

from functools import partial

from yoke.backends.base import Rows
from yoke.layers.context import Context
from yoke.layers.decoder import Blueprint
from yoke.layers.norm import RMSNorm
from yoke.layers.vocabulary import Vocabulary
from yoke.models import llama

_NORM_OFFSET = 1.0  # a norm's weights are stored as their distance from one
# Beside a vision encoder, in older checkpoints and in newer ones: the language model's root, and its head.
_NESTED = {"language_model.model": "language_model.lm_head", "model.language_model": "lm_head"}
_ENCODER = ("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector.")

norm = partial(RMSNorm, offset=_NORM_OFFSET)


class Block:
    def __init__(self, context: Context, name: str, layer: int) -> None:
        self.before_attention = norm(context, f"{name}.input_layernorm")
        self.attention = llama.attention(context, f"{name}.self_attn", layer, _NORM_OFFSET)
        self.after_attention = norm(context, f"{name}.post_attention_layernorm")
        self.before_mlp = norm(context, f"{name}.pre_feedforward_layernorm")
        self.mlp = llama.mlp(context, f"{name}.mlp")
        self.after_mlp = norm(context, f"{name}.post_feedforward_layernorm")

    def __call__(self, x: Rows) -> Rows:
        x = self.after_attention.add_to(x, self.attention.output, self.attention(self.before_attention(x)))
        return self.after_mlp.add_to(x, self.mlp.down, self.mlp(self.before_mlp(x)))


def blueprint(context: Context) -> Blueprint:
    context.checkpoint.ignore_under(*_ENCODER)
    root = next((root for root in _NESTED if f"{root}.norm.weight" in context.checkpoint), "model")
    head, scale = _NESTED.get(root, "lm_head"), context.config.width**0.5
    return Blueprint(
        Vocabulary(context, embedding=f"{root}.embed_tokens", head=head, scale=scale),
        block=lambda index: Block(context, f"{root}.layers.{index}", index),
        final_norm=lambda: norm(context, f"{root}.norm"),
    )
