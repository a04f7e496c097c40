"""Small random checkpoints, saved by transformers, in shapes chosen to be awkward."""

import random

import tokenizers
import torch
import transformers

VOCAB = 517
_COMMON = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0}


def llama(width, heads, kv_heads, head_size, mlp, kind=transformers.LlamaConfig, layers=2, **extra):
    return kind(
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_size,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        max_position_embeddings=1024,
        **_COMMON | extra,
    )


_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LINEAR = {"rope_type": "linear", "rope_theta": 3e4, "factor": 4.0}
SHAPES = {
    "llama-80": lambda: llama(138, 6, 2, 80, 1100, layers=3, attention_bias=True, mlp_bias=True),
    "llama3-128": lambda: llama(100, 2, 2, 128, 77, rope_parameters=_LLAMA3, tie_word_embeddings=True),
    "llama-256": lambda: llama(64, 2, 1, 256, 96, rope_parameters=_LINEAR),
    "qwen2-16": lambda: llama(112, 7, 1, 16, 200, transformers.Qwen2Config, tie_word_embeddings=True),
    "gpt2-48": lambda: transformers.GPT2Config(n_embd=240, n_head=5, n_layer=2, n_inner=333, **_COMMON),
}


def save(folder, config, dtype=torch.bfloat16, **options):
    """Norms and biases are moved off their initial values, so that a dropped one shows."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.3 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
    model.to(dtype).save_pretrained(folder, **options)
    words = {f"w{token}": token for token in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [{"prompt_token_ids": rng.choices(range(1, VOCAB), k=length)} for length in lengths]
