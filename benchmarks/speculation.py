"""Tokens a second with speculation and without, on work that copies and work that does not."""

import argparse
from time import perf_counter

from yoke import LLM, SamplingParams

CODE = '''def merge_intervals(items):
    """Join the intervals that overlap, and return them in order."""
    merged = []
    for start, stop in sorted(items):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        else:
            merged.append((start, stop))
    return merged


def total_length(items):
    """The length that the intervals cover, counting each point once."""
    return sum(stop - start for start, stop in merge_intervals(items))
'''
PASSAGE = (
    "The harbour silted up in the winter of 1742, and the merchants who had grown rich on wool moved their "
    "warehouses four miles down the coast. Those who stayed behind turned to fishing, to brewing, and in the "
    "end to smuggling, which paid better than either. By the time the railway came, there was hardly a "
    "cellar in the town that did not have a second door."
)
TOPICS = ["vaccines", "tides", "banks", "volcanoes", "elections", "engines", "bees", "rainbows"]
FORMS = ["Explain how {} work.", "Write a story about {}.", "Write a letter on {}.", "Praise {} in a speech."]


def chat(message: str, reply: str = "") -> str:
    return f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n{reply}"


EDIT = chat(
    f"```python\n{CODE}```\nRepeat this code, with `items` renamed to `spans`.",
    '```python\ndef merge_intervals(spans):\n    """Join the',
)
FREE = [chat(form.format(topic)) for form in FORMS for topic in TOPICS]
WORK = {  # prompts, and a temperature
    "Code edit": ([EDIT], 0),
    "Quotation": ([chat(f"Repeat this text word for word:\n\n{PASSAGE}")], 0),
    "Free writing, greedy": (FREE[8:9], 0),
    "Free writing, sampled": (FREE[8:9], 0.8),
    "4 requests": (FREE[::9], 0.8),
    "32 requests": (FREE, 0.8),
}


def measure(llm: LLM, prompts: list[str], temperature: float) -> tuple[float, list[str]]:
    params = SamplingParams(max_tokens=150, temperature=temperature, seed=0)
    start = perf_counter()
    replies = [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False)]
    rate = sum(len(reply.token_ids) for reply in replies) / (perf_counter() - start)
    return rate, [reply.text for reply in replies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one that reads ChatML"
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="the best counts; all but the first find the prompt cached"
    )
    options = parser.parse_args()
    with LLM(options.model, speculation=False) as plain, LLM(options.model) as drafting:
        print(f"{'Tokens a second':24}{'Without':>8}{'With':>8}{'Ratio':>8}")
        for name, work in WORK.items():
            runs = [measure(llm, *work) for _ in range(options.rounds) for llm in (plain, drafting)]
            assert all(texts == runs[0][1] for _, texts in runs), "speculation changed a reply"
            off, on = (max(rate for rate, _ in runs[side::2]) for side in range(2))
            print(f"{name:24}{off:8.0f}{on:8.0f}{on / off:8.2f}")


if __name__ == "__main__":
    main()
