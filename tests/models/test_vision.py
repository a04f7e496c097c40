"""Images give what they give in transformers, through its PIL processor and its model."""

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from checkpoints import IMAGE_TOKEN, PICTURE, SEEING
from oracle import SCORED, exact_logprobs, exact_model, logprobs
from rigs import CPU, host_rig

from yoke import LLM
from yoke.image import Image
from yoke.layers import vision


def picture(height, width):
    """Blotches, which outlast a resizing as fine noise would not."""
    coarse = np.random.default_rng(height).integers(
        256, size=(height // 9 + 1, width // 9 + 1, 3), dtype=np.uint8
    )
    return PIL.Image.fromarray(coarse).resize((width, height))


def processed(folder, pictures):
    return transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")


@pytest.mark.parametrize(
    ("card", "limits", "tolerance"),
    [
        (None, vision.LIMITS["cpu"], 1e-5),
        (None, vision.Limits(rows=80, pairs=3000), 1e-5),  # some windows to a slice
        (None, vision.Limits(rows=7, pairs=100), 1e-5),  # some slices to a window
        (CPU, vision.LIMITS["cpu"], 0.02),
    ],
)
@pytest.mark.parametrize("shape", SEEING)
def test_the_encoder(checkpoint, monkeypatch, shape, card, limits, tolerance):
    monkeypatch.setitem(vision.LIMITS, "cpu", limits)
    folder = checkpoint(shape)
    decoder, tower = host_rig(folder, card).decoder, exact_model(str(folder)).model.visual
    for rows, columns in [(2, 2), (7, 11), (6, 3), (1, 13)]:
        source = picture(28 * rows, 28 * columns)
        inputs = processed(folder, [source])
        expected = tower(inputs.pixel_values, inputs.image_grid_thw).pooler_output
        got = decoder.encode(Image(0, rows, columns, source.tobytes(), b""))
        assert (got - expected).norm() < tolerance * expected.norm()


def test_prompts_with_images_on_three_ranks(checkpoint):
    """The pictures are shrunk, enlarged and only rounded, and they straddle the prompt's chunks."""
    folder, pictures = checkpoint("qwen2.5-vl"), [picture(500, 730), picture(20, 33), picture(200, 90)]
    prompts = [
        {"prompt": f"w1 w2 {PICTURE} w3 {PICTURE}{PICTURE} w4 w5", "multi_modal_data": {"image": pictures}},
        {"prompt": f"{PICTURE} w6", "multi_modal_data": {"image": pictures[2:]}},
    ]
    split = {"tensor_parallel_size": 3, "distributed_executor_backend": "mp"}
    with LLM(folder, max_num_batched_tokens=131, **split) as llm:
        outputs = llm.generate(prompts, SCORED, use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
        kinds = torch.tensor([tokens]) == IMAGE_TOKEN
        inputs = processed(folder, prompt["multi_modal_data"]["image"])
        expected = exact_logprobs(folder, tokens, mm_token_type_ids=kinds.int(), **inputs)
        errors = (torch.tensor([each for part in logprobs(output) for each in part]) - expected).abs()
        assert max(errors.mean(), errors[-SCORED.max_tokens :].mean()) < 0.02
