"""Published weights agree with transformers on prose."""

import pytest
import torch
from folders import SMOL, folder_of
from oracle import exact_logprobs, mean_errors
from prose import PROSE
from ranks import Ranks
from transformers import AutoTokenizer

from yoke import LLM


@pytest.mark.parametrize(("name", "tolerance"), [(SMOL, 0.02), ("gpt2", 0.11)])
def test_real_models_on_prose(name, tolerance):
    with LLM(name, max_num_batched_tokens=200) as llm:
        assert max(mean_errors(llm, name, PROSE)) < tolerance

    prompts = AutoTokenizer.from_pretrained(folder_of(name))(PROSE).input_ids
    [(tokens, got)] = Ranks(folder_of(name), dtype="float32").logprobs(prompts[-1:], 2)
    assert (got - exact_logprobs(name, tokens)).abs().mean() < 1e-4

    rounded = Ranks(folder_of(name), quantization="int8").logprobs(prompts, 0)
    gaps = torch.cat([exact_logprobs(name, tokens) - got for tokens, got in rounded])
    assert gaps.mean().exp() == pytest.approx(1, abs=0.02)  # the ratio of the perplexities
