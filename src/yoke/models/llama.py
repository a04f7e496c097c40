"""Llama, and Qwen2 and Qwen2.5, which differ from it only in their biases."""

from yoke.backends.base import Rows
from yoke.layers.attention import Attention
from yoke.layers.context import Context
from yoke.layers.decoder import Blueprint
from yoke.layers.linear import Projection
from yoke.layers.mlp import MLP
from yoke.layers.norm import RMSNorm
from yoke.layers.vocabulary import Vocabulary


class Block:
    def __init__(self, context: Context, name: str) -> None:
        config = context.config
        self.attention_norm = RMSNorm(context, f"{name}.input_layernorm")
        self.attention = Attention(
            context,
            query=Projection(f"{name}.self_attn.q_proj", config.qkv_bias),
            key=Projection(f"{name}.self_attn.k_proj", config.qkv_bias),
            value=Projection(f"{name}.self_attn.v_proj", config.qkv_bias),
            output=Projection(f"{name}.self_attn.o_proj", config.output_bias),
        )
        self.mlp_norm = RMSNorm(context, f"{name}.post_attention_layernorm")
        self.mlp = MLP(
            context,
            gate=Projection(f"{name}.mlp.gate_proj", config.mlp_bias),
            up=Projection(f"{name}.mlp.up_proj", config.mlp_bias),
            down=Projection(f"{name}.mlp.down_proj", config.mlp_bias),
        )

    def __call__(self, x: Rows) -> Rows:
        x = self.attention.add_to(x, self.attention_norm(x))
        return self.mlp.add_to(x, self.mlp_norm(x))


def blueprint(context: Context) -> Blueprint:
    context.checkpoint.ignore(".rotary_emb.inv_freq")
    return Blueprint(
        Vocabulary(context, embedding="model.embed_tokens", head="lm_head"),
        block=lambda index: Block(context, f"model.layers.{index}"),
        final_norm=lambda: RMSNorm(context, "model.norm"),
    )
