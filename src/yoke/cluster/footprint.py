"""The bytes that a shard takes, from the model's shape alone. Norms and biases are a thousandth of them."""

import math

from yoke.config import EngineConfig
from yoke.model_config import ModelConfig
from yoke.quantization import PADDED_STEP, Scheme
from yoke.shard import Plan, Shard


def weight_bytes(config: EngineConfig, model: ModelConfig, plan: Plan, rank: int) -> int:
    shard = plan.shards[rank]
    sizes = Footprint(model, shard, float32=config.float32, card=plan.cards[rank] is not None)
    first, last = shard.layers.start == 0, shard.layers.stop == model.layers
    return int(sum(map(sizes.layer, shard.layers)) + sizes.ends(first=first, last=last, sees=rank == 0))


def token_bytes(config: EngineConfig, model: ModelConfig, shard: Shard) -> int:
    """Of KV."""
    return 2 * len(shard.layers) * len(shard.kv_heads) * model.head_size * (4 if config.float32 else 2)


class Footprint:
    """A quantization_config's lists of modules are read against Llama's names, which most families share."""

    def __init__(
        self, model: ModelConfig, shard: Shard, *, float32: bool = False, card: bool = False
    ) -> None:
        self._model, self._shard, self._number = model, shard, 4 if float32 else 2
        self._card = card
        self._quantization = None if float32 else model.quantization  # in float32, codes are expanded

    def layer(self, index: int) -> float:
        model, shard, name = self._model, self._shard, f"model.layers.{index}"
        queries, kv = len(shard.heads) * model.head_size, len(shard.kv_heads) * model.head_size
        if model.head_padding:  # padded heads are held in floats
            total = 2.0 * (queries + kv) * model.width * self._number
        else:
            total = self._output(f"{name}.self_attn.o_proj", queries, model.heads * model.head_size)
            for part, outputs in (("q", queries), ("k", kv), ("v", kv)):
                total += self._input(f"{name}.self_attn.{part}_proj", outputs)
        if not model.moe or index not in model.moe.layers:
            return total + self._mlp(f"{name}.mlp", len(shard.mlp), model.mlp_width)
        router = model.moe.experts * model.width * self._number
        expert = self._mlp(f"{name}.mlp.experts.0", model.moe.width, model.moe.width)
        return total + router + len(shard.experts) * expert

    def ends(self, *, first: bool, last: bool, sees: bool) -> float:
        """What the ends of a pipeline hold beside their layers."""
        model, tokens, total = self._model, len(self._shard.vocab), 0.0
        if first or (last and model.tied_embeddings):
            total += self._input("model.embed_tokens", tokens, table=True)
        if last and not model.tied_embeddings:
            total += self._input("lm_head", tokens)
        if first and model.rope is None:
            total += model.max_positions * model.width * self._number
        if sees and model.vision:
            total += model.vision.parameters * self._number
        return total

    def _mlp(self, name: str, held: int, width: int) -> float:
        gate = self._input(f"{name}.gate_proj", held) if self._model.gated_mlp else 0
        return gate + self._input(f"{name}.up_proj", held) + self._output(f"{name}.down_proj", held, width)

    def _input(self, name: str, outputs: int, *, table: bool = False) -> float:
        """A projection from the residual stream."""
        return outputs * self._row(name, self._model.width, self._model.width, table)

    def _output(self, name: str, held: int, inputs: int) -> float:
        """One to the residual stream, from `held` of its inputs."""
        return self._model.width * self._row(name, held, inputs, False)

    def _row(self, name: str, held: int, inputs: int, table: bool) -> float:
        scheme = self._quantization and self._quantization.expected(name, table=table)
        plain = held * self._number
        if not scheme or not held:
            return plain
        columns, group = _columns(scheme, held, inputs)
        halved = scheme.kind == "int4" and (self._card or group >= columns or group % PADDED_STEP == 0)
        # On a card, a group's scale and zero share a word. On the CPU each has its own.
        words = 2 if not self._card and (scheme.kind == "int4" or not scheme.symmetric) else 1
        # The loader falls back on floats too, when codes and their padding would take more.
        return min(plain, columns / (1 + halved) + 4 * words * math.ceil(columns / group))


def _columns(scheme: Scheme, held: int, inputs: int) -> tuple[int, int]:
    """Those of a row, with their padding, and those of a group."""
    group = scheme.group or inputs
    if not scheme.act_order or held == inputs:
        return held, group
    # The shard has a random share of every group, and each is padded to hold nearly the largest.
    share = held / inputs
    large = group * share + 1.5 * math.sqrt(group * share * (1 - share))
    padded = math.ceil(large / PADDED_STEP) * PADDED_STEP
    return math.ceil(inputs / group) * padded, padded
