"""Logprobs agree with transformers."""

import pytest
from checkpoints import SHAPES, random_prompts
from folders import SMOL
from oracle import mean_errors
from prose import PROSE

from yoke import LLM


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [(SMOL, "auto", 0.02), ("gpt2", "auto", 0.11), (SMOL, "float32", 1e-4)],
)
def test_real_models_on_prose(name, dtype, tolerance):
    with LLM(name, dtype=dtype, max_num_batched_tokens=200) as llm:
        assert max(mean_errors(llm, name, PROSE)) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 0.015), ("float32", 1e-5)])
@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_shapes(checkpoint, shape, dtype, tolerance):
    with LLM(checkpoint(shape), dtype=dtype, max_num_batched_tokens=231, block_size=48) as llm:
        assert max(mean_errors(llm, checkpoint(shape), random_prompts(600, 2, 37))) < tolerance
