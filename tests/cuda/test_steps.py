"""Whole models through the back end, with and without graphs and overlap."""

import random
from dataclasses import replace

import msgspec
import pytest
import torch
from cuda_values import MOE
from rigs import GPT2, LLAMA, TOLERANCE, Rig, dummy_config, prompts, scored, worst_error

from yoke.backends.cuda import backend
from yoke.errors import StartError
from yoke.image import Image
from yoke.protocol import Admission, Chunk, Step
from yoke.sampling import Sampler

pytestmark = pytest.mark.triton

GEMMA = LLAMA | {"model_type": "gemma3_text", "sliding_window": 3, "sliding_window_pattern": 2}
SEEING = LLAMA | {
    "model_type": "qwen2_5_vl",
    "num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10, "mrope_section": [9, 14, 17]},
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "num_heads": 2,
        "intermediate_size": 20,
        "out_hidden_size": 138,
    },
}


def check_values(card, folder, config, lengths, max_tokens):
    rig, requests = Rig(config, folder, card), scored(prompts(*lengths))
    before = rig.backend.progress
    assert worst_error(config, folder, requests, rig.generate(requests, max_tokens)) < TOLERANCE[config.dtype]
    assert rig.backend.progress != before and rig.room.free_bytes > 0


def test_values(card, dtype, tmp_path):
    """Three requests decode in the bucket for four, after a prompt that is cut into chunks."""
    config = dummy_config(tmp_path, LLAMA, dtype=dtype, max_num_batched_tokens=8, speculation=False)
    check_values(card, tmp_path, config, (2, 1, 9), 2)


@pytest.mark.parametrize(("shape", "quantization"), [(GPT2, "fp8"), (MOE, "int8")], ids=["gpt2", "experts"])
def test_quantized_models(card, dtype, tmp_path, shape, quantization):
    """A chunk as short as a draft runs in a graph, here with a row of padding."""
    config = dummy_config(tmp_path, shape, dtype=dtype, quantization=quantization)
    check_values(card, tmp_path, config, (3,), 2)


def test_gemma(card, dtype, tmp_path, monkeypatch):
    """Its real weights overflow float16, which is all that the interpreter has. Dummy ones do not."""
    for refused in ["float16"] + ["auto"] * (not card.has_bfloat16):
        with pytest.raises(StartError, match="--dtype bfloat16"):
            Rig(dummy_config(tmp_path, GEMMA, dtype=refused), tmp_path, card)
    monkeypatch.setattr(backend, "_choose_dtype", lambda *_: getattr(torch, dtype))
    check_values(card, tmp_path, dummy_config(tmp_path, GEMMA, dtype=dtype, speculation=False), (5,), 2)


def test_an_image_across_steps_in_flight(card, dtype, tmp_path):
    """The second step is one token of the image, which no graph may take. The text after it is in a graph."""
    config, [prompt] = dummy_config(tmp_path, SEEING, dtype=dtype), prompts(8)
    image, pixels = Image(1, 2, 2, b"", b"digest"), random.Random(0).randbytes(56 * 56 * 3)
    chunk = Chunk(0, 0, 4, (), (), 0, True)
    admission = Admission(0, prompt, 8, Sampler(prompt_logprobs=0), images=(image,))
    steps = [Step(0, 0, [admission], [msgspec.structs.replace(chunk, blocks=(0,))], {image.digest: pixels})]
    steps += [Step(0, 0, [], [msgspec.structs.replace(chunk, start=a, stop=b)]) for a, b in ((4, 5), (5, 7))]

    def logprobs(card):
        launches = list(map(Rig(config, tmp_path, card).runner.launch, steps))
        return [score.logprob for launch in launches for score in launch.finish().prompt_scores[0]]

    assert logprobs(card) == pytest.approx(logprobs(None), abs=TOLERANCE[dtype])


def test_graphs_and_overlap_change_no_token(card, dtype, tmp_path):
    """The bias makes a row repeat a token, unless its penalty sees the one that is still in flight."""
    config = dummy_config(tmp_path, GPT2, dtype=dtype, max_num_seqs=2, speculation=False)
    biases = {token: 100 - 20 * token for token in range(4)}
    samplers = [Sampler(temperature=0, logit_bias=biases, presence_penalty=200), Sampler(seed=1, logprobs=1)]
    requests = list(zip(prompts(2, 1), samplers, strict=True))
    overlapped = Rig(config, tmp_path, card).generate(requests, 3)
    assert overlapped[0][0] == [0, 1, 2]
    eager = Rig(replace(config, enforce_eager=True), tmp_path, card)
    assert eager.generate(requests, 3, depth=1) == overlapped


def test_buckets_end_at_the_limit():
    assert [backend.buckets(limit) for limit in (1, 3, 27)] == [[1], [1, 2, 3], [1, 2, 4, 8, 16, 24, 27]]
