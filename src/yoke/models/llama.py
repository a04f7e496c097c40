"""Llama, and the families that differ from it only by options: Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from yoke.backends.base import Rows
from yoke.layers.attention import Attention
from yoke.layers.context import Context
from yoke.layers.decoder import Blueprint
from yoke.layers.experts import Expert, Mixture
from yoke.layers.linear import Projection
from yoke.layers.mlp import MLP
from yoke.layers.norm import RMSNorm, head_norms
from yoke.layers.vocabulary import Vocabulary
from yoke.model_config import Moe


def attention(context: Context, name: str, layer: int, norm_offset: float = 0.0) -> Attention:
    config, norms = context.config, None
    if config.head_norms:
        norms = head_norms(context, query=f"{name}.q_norm", key=f"{name}.k_norm", offset=norm_offset)
    return Attention(
        context,
        layer,
        query=Projection(f"{name}.q_proj", config.qkv_bias),
        key=Projection(f"{name}.k_proj", config.qkv_bias),
        value=Projection(f"{name}.v_proj", config.qkv_bias),
        output=Projection(f"{name}.o_proj", config.output_bias),
        norms=norms,
    )


def mlp(context: Context, name: str) -> MLP:
    gate, up, down = _gated(name, context.config.mlp_bias)
    return MLP(context, gate=gate, up=up, down=down)


def mixture(context: Context, name: str, moe: Moe) -> Mixture:
    """transformers saves either three tensors for each expert, or two that stack all the experts."""

    def expert(index: int) -> Expert:
        stack, slab = f"{name}.experts.gate_up_proj", (index, moe.experts)
        if stack not in context.checkpoint:
            return _gated(f"{name}.experts.{index}")
        gate, up = (Projection(stack, slab=slab, index=half, stacked=2) for half in range(2))
        return gate, up, Projection(f"{name}.experts.down_proj", slab=slab)

    return Mixture(context, moe, router=f"{name}.gate", expert=expert)


def _gated(name: str, bias: bool = False) -> Expert:
    gate, up, down = (Projection(f"{name}.{part}_proj", bias) for part in ("gate", "up", "down"))
    return gate, up, down


class Block:
    def __init__(self, context: Context, name: str, layer: int) -> None:
        moe = context.config.moe
        self.attention_norm = RMSNorm(context, f"{name}.input_layernorm")
        self.attention = attention(context, f"{name}.self_attn", layer)
        self.mlp_norm = RMSNorm(context, f"{name}.post_attention_layernorm")
        self.mlp = (
            mixture(context, f"{name}.mlp", moe)
            if moe and layer in moe.layers
            else mlp(context, f"{name}.mlp")
        )

    def __call__(self, x: Rows) -> Rows:
        x = self.attention.add_to(x, self.attention_norm(x))
        return self.mlp.add_to(x, self.mlp_norm(x))


def blueprint(context: Context, root: str = "model") -> Blueprint:
    context.checkpoint.ignore(".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")
    return Blueprint(
        Vocabulary(context, embedding=f"{root}.embed_tokens", head="lm_head"),
        block=lambda index: Block(context, f"{root}.layers.{index}", index),
        final_norm=lambda: RMSNorm(context, f"{root}.norm"),
    )
