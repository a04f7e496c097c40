"""A checkpoint that recites: each token has one successor, so a prompt's last token picks the script."""

from itertools import pairwise

import tokenizers
import torch
import transformers
from dialects import FAMILIES, HERMES_CALL, template

OSLO, LIMA = {"city": "Oslo", "days": 2}, {"city": "Lima", "days": 1}
SPECIAL = ["<|im_end|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<s>", "<|python_tag|>"]

# From a cue to the tokens of its reply. No token comes twice.
SCRIPTS = {
    "@plain": ["Hello", " there.", " Good", "bye ☺"],
    "@think": ["<think>", "\nTwo and", " two.\n", "</think>", "\n\nIt is", " four."],
    "@calls": [
        *["<thi", "nk>I should", " look.</th", "ink>\n\nLooking.\n<tool", '_call>\n{"name": "wea'],
        *['ther", "arguments": {"city', '": "Oslo", ', '"days": 2}}\n</tool_call>\n<tool_call>\n{"na'],
        *['me": "weather", "arguments": {"city": "Li', 'ma", "days": 1}}', "\n</tool_call>"],
    ],
    "@mistral": [
        *["[THINK]", "Hmm.", "[/THINK]", "<s>", "[TOOL_CALLS]", "weather", "[ARGS]"],
        *['{"city": "Os', 'lo", "days": 2}'],
    ],
}

_CUE = "{{ cue or messages[-1].content }}"
QWEN = "<s>" + template(
    HERMES_CALL, opening=_CUE + "{% if enable_thinking is false %}<think></think>{% endif %}"
)
MISTRAL = FAMILIES["mistral"].template + "{# [THINK] #}" + _CUE


def save(folder):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    bos = ("<s>", tokenizer.token_to_id("<s>"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[bos])
    chains = [[cue, *script, SPECIAL[0]] for cue, script in SCRIPTS.items()]
    tokenizer.add_tokens([token for chain in chains for token in chain if token not in SPECIAL])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=QWEN, eos_token=SPECIAL[0]
    ).save_pretrained(folder)

    size, end = tokenizer.get_vocab_size(), tokenizer.token_to_id(SPECIAL[0])
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=size,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=16,
        max_position_embeddings=2048,
        bos_token_id=None,
        eos_token_id=end,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.model.embed_tokens.weight += torch.eye(size)
    model.model.norm.weight += 1
    for chain in chains:
        for token, successor in pairwise(map(tokenizer.token_to_id, chain)):
            model.lm_head.weight[successor, token] = 4
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder
