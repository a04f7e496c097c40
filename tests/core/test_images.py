"""Prompts with images give what they give in transformers, however the core cuts and caches them."""

import hashlib
from contextlib import closing

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from checkpoints import IMAGE_TOKEN, VISION_END, VISION_START
from engines import Driver, joined
from oracle import exact_logprobs

from yoke.image import Image
from yoke.sampling import Sampler


def request(*parts, **settings):
    """A part is a list of tokens, or an image's rows, columns and seed."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, tuple):
            rows, columns, seed = part
            coarse = np.random.default_rng(seed).integers(256, size=(rows, columns, 3), dtype=np.uint8)
            pixels = coarse.repeat(28, 0).repeat(28, 1).tobytes()
            images.append(Image(len(prompt) + 1, rows, columns, pixels, hashlib.sha256(pixels).digest()))
            part = [VISION_START, *[IMAGE_TOKEN] * (rows * columns), VISION_END]
        prompt += part
    sampler = Sampler(seed=1, logprobs=0, bad_words=((IMAGE_TOKEN,),), **settings)
    return {"prompt": prompt, "images": tuple(images), "max_tokens": 40, "sampler": sampler}


def errors(folder, request, updates):
    tokens, scores = joined(updates)
    tokens, inputs = request["prompt"] + tokens, {}
    if images := request["images"]:
        pictures = [PIL.Image.frombytes("RGB", (28 * i.columns, 28 * i.rows), i.pixels) for i in images]
        inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
        inputs["mm_token_type_ids"] = (torch.tensor([tokens]) == IMAGE_TOKEN).int()
    expected = exact_logprobs(folder, tokens, **inputs)[-len(scores) :]
    return (torch.tensor([score.logprob for score in scores]) - expected).abs()


@pytest.mark.parametrize(
    ("shape", "settings", "tolerance"),
    [
        ("qwen2-vl", {"tensor_parallel_size": 2}, 0.02),
        ("qwen2.5-vl", {"pipeline_parallel_size": 2, "dtype": "float32"}, 1e-4),
    ],
)
def test_chunks_prefixes_and_preemption(checkpoint, shape, settings, tolerance):
    folder, limits = (
        checkpoint(shape),
        {"block_size": 16, "num_gpu_blocks_override": 12, "max_model_len": 160},
    )
    requests = [
        request([1, 2], (5, 8, 0), [3]),
        request([1, 2], (5, 8, 0), [4], choice=1),  # its cached prefix ends inside the image
        request([1, 2], (5, 8, 1), [3]),  # the same tokens, and another picture
        request((7, 3, 2), [5, 6], (2, 2, 3), (7, 3, 2), [7], prompt_logprobs=0),
        request([8, IMAGE_TOKEN, 9], prompt_logprobs=0),  # with no image, a token like any other
    ]
    with closing(Driver(folder, max_num_batched_tokens=13, **limits, **settings)) as driver:
        replies = driver.run(requests)
        assert driver.counters.preemptions
    assert [updates[0].cached_tokens for updates in replies] == [0, 32, 0, 0, 0]
    for each, updates in zip(requests, replies, strict=True):
        assert errors(folder, each, updates).mean() < tolerance
