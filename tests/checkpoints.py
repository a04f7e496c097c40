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
_YARN = {"rope_type": "yarn", "rope_theta": 1e5, "factor": 8.0, "original_max_position_embeddings": 128}
_LAST_WINDOWED = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 50, "norm_topk_prob": True}


def gemma(width, head_size, **extra):
    ropes = {
        "full_attention": dict(_LINEAR),
        "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
    }
    options = {
        "sliding_window": 21,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 50,
        "rope_parameters": ropes,
    }
    return llama(width, 4, 2, head_size, 150, transformers.Gemma3TextConfig, layers=3, **options | extra)


_SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
FAMILIES = {
    "qwen3": lambda: llama(
        848,
        7,
        1,
        48,
        200,
        transformers.Qwen3Config,
        rope_parameters=dict(_YARN),
        attention_bias=True,
        **_LAST_WINDOWED,
    ),
    "qwen3-moe": lambda: llama(
        100,
        7,
        1,
        32,
        90,
        transformers.Qwen3MoeConfig,
        layers=3,
        mlp_only_layers=[1],
        tie_word_embeddings=True,
        **_EXPERTS,
    ),
    "mistral": lambda: llama(90, 6, 3, 32, 130, transformers.MistralConfig, sliding_window=33),
    "gemma3": lambda: gemma(104, 32),
    "gemma3-nested": lambda: transformers.Gemma3Config(
        text_config=gemma(72, 22, attention_bias=True, tie_word_embeddings=False).to_dict(),
        vision_config=_SIGLIP,
        mm_tokens_per_image=1,
        tie_word_embeddings=False,
    ),
}

# The last tokens of a model that sees. The others are the words w0, w1 and so on.
MARKERS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
VISION_START, VISION_END, IMAGE_TOKEN, VIDEO_TOKEN = range(VOCAB - 4, VOCAB)
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type in ('image', 'image_url') %}" + PICTURE + "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


def seeing(kind, head_size, tied, **tower):
    text = {
        "hidden_size": 3 * head_size,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "intermediate_size": 130,
        "num_hidden_layers": 2,
        "max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e3,
            "mrope_section": [3, 6, head_size // 2 - 9],
        },
    }
    return kind(
        text_config=text | _COMMON,
        vision_config={"num_heads": 2} | tower,
        tie_word_embeddings=tied,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
        image_token_id=IMAGE_TOKEN,
        video_token_id=VIDEO_TOKEN,
    )


SEEING = {
    "qwen2-vl": lambda: seeing(transformers.Qwen2VLConfig, 32, True, depth=2, embed_dim=40, hidden_size=96),
    "qwen2.5-vl": lambda: seeing(
        transformers.Qwen2_5_VLConfig,
        24,
        False,
        depth=3,
        hidden_size=56,
        intermediate_size=75,
        out_hidden_size=72,
        window_size=84,
        fullatt_block_indexes=[1],
    ),
}
CONFIGS = SHAPES | FAMILIES | SEEING


def model_class(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save(folder, config, dtype=torch.bfloat16, **options):
    """Norms and biases are moved off their initial values, so that a dropped one shows."""
    torch.manual_seed(0)
    model = model_class(config).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.3 * torch.randn_like(parameter)
            else:
                stacked = parameter.dim() == 3  # experts
                parameter.normal_(std=(parameter[0, 0] if stacked else parameter[0]).numel() ** -0.5)
    model.to(dtype).save_pretrained(folder, **options)
    markers = MARKERS if hasattr(config, "video_token_id") else []
    words = [f"w{token}" for token in range(config.get_text_config().vocab_size - len(markers))] + markers
    ids = {word: token for token, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(markers)
    template = _TEMPLATE if markers else None
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(
        folder
    )
    if markers:
        transformers.Qwen2VLImageProcessorPil(min_pixels=4 * 28**2, max_pixels=320 * 28**2).save_pretrained(
            folder
        )
    return folder


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [{"prompt_token_ids": rng.choices(range(1, VOCAB), k=length)} for length in lengths]
