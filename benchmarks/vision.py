"""Seconds for one request with an image, in Yoke and in transformers, on the CPU.

The model is random: a quarter of Qwen2-VL-2B's layers and vocabulary, with either generation's encoder.

    python benchmarks/vision.py [qwen2-vl] [qwen2.5-vl]
"""

import asyncio
import base64
import io
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import PIL.Image
import torch
import transformers
from servers import post, server

from yoke import LLM, SamplingParams
from yoke.backends.cpu.isa import ISA

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from checkpoints import PICTURE, save

VOCAB, NEW_TOKENS, CONTEXT = 38_000, 16, 2048
SIZES = [(56, 56), (224, 224), (700, 728)]  # the first only warms up
QUESTION = "w1 w2 w3"
PROMPT = f"<|im_start|>user {PICTURE}{QUESTION}<|im_end|><|im_start|>assistant "
TEXT = {"vocab_size": VOCAB, "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 7}
TEXT |= {"num_attention_heads": 12, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "qwen2-vl": (transformers.Qwen2VLConfig, {"hidden_size": 1536}),
    "qwen2.5-vl": (
        transformers.Qwen2_5_VLConfig,
        {"hidden_size": 1280, "out_hidden_size": 1536, "fullatt_block_indexes": [7]},
    ),
}


def make(name: str, folder: str) -> None:
    kind, tower = MODELS[name]
    markers = {
        f"{marker}_token_id": VOCAB - 4 + index
        for index, marker in enumerate(["vision_start", "vision_end", "image", "video"])
    }
    save(
        folder,
        kind(text_config=dict(TEXT), vision_config={"depth": 8} | tower, tie_word_embeddings=True, **markers),
    )
    transformers.Qwen2VLImageProcessorPil().save_pretrained(folder)


def report(label: str, ask) -> None:
    """Each way starts from a JPEG's bytes."""
    seconds = []
    for size in SIZES:
        file = io.BytesIO()
        PIL.Image.effect_noise(size, 60).convert("RGB").save(file, "JPEG")
        start = time.perf_counter()
        ask(file)
        seconds.append(time.perf_counter() - start)
    print(f"{label:24}", *(f"{each:10.2f}" for each in seconds[1:]), flush=True)


def ask_llm(llm: LLM, file: io.BytesIO) -> None:
    prompt = {"prompt": PROMPT, "multi_modal_data": {"image": PIL.Image.open(file)}}
    llm.generate(
        prompt, SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True), use_tqdm=False
    )


def ask_server(port: int, file: io.BytesIO) -> None:
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "ignore_eos": True}
    asyncio.run(post(port, "/v1/chat/completions", body | {"max_tokens": NEW_TOKENS}))


def ask_transformers(model, tokenizer, file: io.BytesIO) -> None:
    pixels = transformers.Qwen2VLImageProcessorPil()(PIL.Image.open(file), return_tensors="pt")
    text = PROMPT.replace("<|image_pad|>", "<|image_pad|>" * (len(pixels.pixel_values) // 4))
    tokens = tokenizer(text, return_tensors="pt").input_ids
    kinds = (tokens == model.config.image_token_id).int()
    model.generate(
        tokens, mm_token_type_ids=kinds, **pixels, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
    )


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    # Without the instructions for it, PyTorch's bfloat16 takes minutes.
    dtypes = ["float32", "bfloat16"] if ISA.bf16_dot else ["float32"]
    for name in sys.argv[1:] or MODELS:
        print(f"{name:24}", *(f"{f'{width}x{height}':>10}" for width, height in SIZES[1:]), flush=True)
        with tempfile.TemporaryDirectory() as folder:
            make(name, folder)
            # Drafts would flatter Yoke, as a random model repeats itself.
            with LLM(folder, device="cpu", max_model_len=CONTEXT, speculation=False) as llm:
                report("Yoke, LLM", partial(ask_llm, llm))
            with server(folder, "--device=cpu", f"--max-model-len={CONTEXT}", "--no-speculation") as (
                port,
                _,
            ):
                report("Yoke, HTTP", partial(ask_server, port))
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            for dtype in dtypes:
                model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
                report(f"transformers, {dtype}", partial(ask_transformers, model, tokenizer))


if __name__ == "__main__":
    main()
