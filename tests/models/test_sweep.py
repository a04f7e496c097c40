"""Random odd shapes of each family, in random formats, on random numbers of ranks, against transformers."""

import random

import pytest
import quantizers
import transformers
from checkpoints import VOCAB, gemma, llama, save
from ranks import Ranks


def random_config(family, rng):
    kv_heads, size = rng.choice([1, 1, 2, 3]), rng.choice([16, 22, 32, 48, 80, 128, 256])
    heads, mlp = kv_heads * rng.choice([1, 2, 3, 7]), rng.choice([33, 100, 257, 1100])
    width = heads * -(-rng.choice([70, 130, 848]) // heads)
    options = {"tie_word_embeddings": rng.random() < 0.5, "attention_bias": rng.random() < 0.5}
    options["vocab_size"] = VOCAB + rng.randrange(200)
    window = {"sliding_window": rng.choice([1, 17, 100])}
    if family == "gpt2":
        sizes = {"n_embd": heads * min(size, 48), "n_head": heads, "n_inner": mlp, "n_layer": 2}
        return transformers.GPT2Config(vocab_size=VOCAB, bos_token_id=0, eos_token_id=0, **sizes)
    if family == "gemma3":
        return gemma(4 * -(-width // 4), size, **options | window)
    experts = rng.choice([2, 7, 33])
    kind, own = {
        "llama": (transformers.LlamaConfig, {"mlp_bias": rng.random() < 0.5}),
        "mistral": (transformers.MistralConfig, window),
        "qwen2": (transformers.Qwen2Config, window | {"use_sliding_window": True, "max_window_layers": 1}),
        "qwen3": (transformers.Qwen3Config, {}),
        "qwen3_moe": (
            transformers.Qwen3MoeConfig,
            {
                "num_experts": experts,
                "num_experts_per_tok": rng.randint(1, min(experts, 8)),
                "moe_intermediate_size": rng.choice([17, 96, 200]),
                "norm_topk_prob": rng.random() < 0.5,
                "mlp_only_layers": rng.choice([[], [0], [1]]),
            },
        ),
    }[family]
    return llama(width, heads, kv_heads, size, mlp, kind, **options | own)


def random_format(family, rng):
    """A quantization_config, its quantizer, and the endings of the modules that it takes."""
    bits, size, act_order = rng.choice([4, 8]), rng.choice([16, 32, 40, 128, -1]), rng.random() < 0.5
    block = [rng.choice([1, 16, 128]), rng.choice([24, 32, 128])]
    linear = ("_proj", ".c_attn", ".c_fc", *rng.choice([(), ("lm_head", ".gate")]))
    packed = quantizers.compressed_config(quantizers.packed_group(["Linear", "Embedding"], bits, size))
    formats = [
        ({"quant_method": "awq", "group_size": size}, quantizers.awq(size), linear),
        (quantizers.gptq_config(bits, size, act_order), quantizers.gptq(bits, size, act_order), linear),
        (packed, quantizers.packed(bits, size), (*linear, "embed_tokens", "wte")),
        (None, None, ()),
        ({"quant_method": "fp8", "weight_block_size": block}, quantizers.fp8(block), linear),
        ({"quant_method": "fp8"}, quantizers.fp8(suffix="weight_scale"), linear),
    ]
    return rng.choice(formats[:4] if family == "gpt2" else formats)


def sweep_error(folder, seed):
    rng = random.Random(seed)
    family = ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "gpt2"][seed % 7]
    plain = save(folder / "plain", random_config(family, rng))
    config, quantize, endings = random_format(family, rng)
    quantized, exact = quantizers.quantize_folder(
        plain, folder, config, lambda name: name.endswith(endings) and quantize
    )
    settings = {"block_size": rng.choice([16, 48, 64]), "max_num_batched_tokens": rng.choice([7, 77, 512])}
    return Ranks(quantized, rng.choice([1, 2, 3, 5]), **settings).mean_error(
        exact, (rng.randrange(300) + 50, 2, 9)
    )


@pytest.mark.parametrize("seed", range(7))
def test_random_shapes_formats_and_ranks(tmp_path, seed):
    assert sweep_error(tmp_path, seed) < 0.02
