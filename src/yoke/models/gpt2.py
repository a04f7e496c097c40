"""GPT-2: learned positions, layer norms, and projections that are stored transposed."""

from functools import partial

from yoke.backends.base import Rows
from yoke.layers.attention import Attention
from yoke.layers.context import Context
from yoke.layers.decoder import Blueprint
from yoke.layers.linear import Projection
from yoke.layers.mlp import MLP
from yoke.layers.norm import LayerNorm
from yoke.layers.vocabulary import Vocabulary

conv1d = partial(Projection, bias=True, transposed=True)


class Block:
    def __init__(self, context: Context, name: str, layer: int) -> None:
        query, key, value = (conv1d(f"{name}.attn.c_attn", index=index, stacked=3) for index in range(3))
        self.attention_norm = LayerNorm(context, f"{name}.ln_1")
        self.attention = Attention(
            context, layer, query=query, key=key, value=value, output=conv1d(f"{name}.attn.c_proj")
        )
        self.mlp_norm = LayerNorm(context, f"{name}.ln_2")
        self.mlp = MLP(context, up=conv1d(f"{name}.mlp.c_fc"), down=conv1d(f"{name}.mlp.c_proj"))

    def __call__(self, x: Rows) -> Rows:
        x = self.attention.add_to(x, self.attention_norm(x))
        return self.mlp.add_to(x, self.mlp_norm(x))


def blueprint(context: Context) -> Blueprint:
    context.checkpoint.ignore(".attn.bias", ".attn.masked_bias")
    # The original checkpoints have no prefix; those that transformers saves have one.
    root = "" if "ln_f.weight" in context.checkpoint else "transformer."
    return Blueprint(
        Vocabulary(context, embedding=f"{root}wte", head="lm_head", positions=f"{root}wpe"),
        block=lambda index: Block(context, f"{root}h.{index}", index),
        final_norm=lambda: LayerNorm(context, f"{root}ln_f"),
    )
