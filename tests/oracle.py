"""Compares Yoke's logprobs with those of transformers in float32, on the same tokens."""

from functools import lru_cache

import torch
import transformers
from checkpoints import model_class

from yoke import SamplingParams

torch.set_num_threads(1)  # its threads spin, and tests run side by side

SCORED = SamplingParams(max_tokens=24, seed=1, logprobs=0, prompt_logprobs=0, ignore_eos=True)


@lru_cache(maxsize=2)
def exact_model(name):
    kind = model_class(transformers.AutoConfig.from_pretrained(name))
    # Its default kernel for experts takes no awkward widths.
    model = kind.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
    return model.eval().requires_grad_(False)


def exact_logprobs(name, tokens, **inputs):
    """Of each token but the first."""
    tokens = torch.tensor(tokens)
    logits = exact_model(str(name))(input_ids=tokens[None], **inputs).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def logprobs(output):
    """Those of the prompt's tokens but the first, and those of the generated tokens."""
    choice = output.outputs[0]
    prompt = zip(output.prompt_token_ids[1:], (output.prompt_logprobs or [])[1:], strict=False)
    generated = zip(choice.token_ids, choice.logprobs, strict=True)
    return [[entry[token].logprob for token, entry in part] for part in (prompt, generated)]


def mean_errors(llm, name, prompts):
    """The mean absolute error over prompt tokens, and over generated tokens."""
    errors = [[], []]
    for output in llm.generate(prompts, SCORED, use_tqdm=False):
        exact = exact_logprobs(name, [*output.prompt_token_ids, *output.outputs[0].token_ids])
        exact = exact.tensor_split([len(output.prompt_token_ids) - 1])
        for found, got, expected in zip(errors, logprobs(output), exact, strict=True):
            found.append((torch.tensor(got) - expected).abs())
    return [torch.cat(found).mean().item() for found in errors]
