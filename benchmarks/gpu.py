"""The CUDA back end on one card, against that card's measured copy bandwidth and matmul rate."""

import argparse
import random
import statistics
from collections.abc import Callable
from contextlib import closing
from time import perf_counter

import torch

from yoke.backends.cuda.card import Card, open_card
from yoke.bench.bare import BareEngine
from yoke.config import EngineConfig
from yoke.model_config import ModelConfig
from yoke.sampling import Sampler


def seconds_on(card: Card, work: Callable[[], object], calls: int = 20) -> float:
    """For one call, from the best of three runs."""
    runs = []
    for _ in range(3):
        card.event().synchronize()
        start = perf_counter()
        for _ in range(calls):
            work()
        card.event().synchronize()
        runs.append((perf_counter() - start) / calls)
    return min(runs)


def ceilings(card: Card, side: int) -> tuple[float, float]:
    """Bytes read and written in a second of copying, and operations in a second of products."""
    source, target = torch.randn(2, 8, side, side, dtype=torch.bfloat16, device=card.device)
    copy = seconds_on(card, lambda: target.copy_(source))
    product = seconds_on(card, lambda: torch.mm(source[0], source[1].T, out=target[0]))
    return 2 * source.nbytes / copy, 2 * side**3 / product


def layer_weights(model: ModelConfig) -> int:
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    return model.layers * model.width * (attention + (2 + model.gated_mlp) * model.mlp_width)


def arrivals(engine: BareEngine, requests: int, prompt: int, reply: int) -> list[float]:
    """Seconds from sending fresh greedy requests to each of their tokens."""
    tokens = range(engine.model.vocab_size)
    batch = [(random.choices(tokens, k=prompt), Sampler(temperature=0)) for _ in range(requests)]
    start = perf_counter()
    return [perf_counter() - start for _ in engine.stream(batch, reply)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Llama-3.1-8B", help="a built-in shape, or a folder with a config")
    parser.add_argument("--prefill", type=int, default=8192, help="tokens in the long prompt")
    parser.add_argument("--requests", type=int, default=1000, help="in the offline run")
    parser.add_argument("--length", type=int, default=256, help="tokens in any other prompt, and in a reply")
    parser.add_argument("--matrix", type=int, default=8192, help="side of the matrices that measure the card")
    options = parser.parse_args()
    prefill, length = options.prefill, options.length

    card = open_card(0, pinned=False)
    bandwidth, rate = ceilings(card, options.matrix)
    torch.cuda.empty_cache()
    print(f"Card          {card.name}, running {options.model}")
    print(f"Copy          {bandwidth / 1e12:.2f} TB/s")
    print(f"Matmul        {rate / 1e12:.0f} TFLOP/s in bfloat16")

    config = EngineConfig(
        model=options.model,
        load_format="dummy",
        device="cuda",
        max_model_len=max(prefill + 1, 2 * length),
        max_num_batched_tokens=prefill,
        max_num_seqs=min(options.requests, 512),
    )
    with closing(BareEngine(config)) as engine:
        model = engine.model
        times = arrivals(engine, 1, length, length)
        speed = (len(times) - 1) / (times[-1] - times[0])
        share = speed * 2 * (layer_weights(model) + model.vocab_size * model.width) / bandwidth
        print(f"One request   {speed:.1f} tok/s, {share:.0%} of the copy bandwidth (target on an H100: 88%)")

        seconds = statistics.median(arrivals(engine, 1, prefill, 1)[0] for _ in range(5))
        attention = 2 * prefill**2 * model.layers * model.heads * model.head_size  # the causal half
        share = (2 * prefill * layer_weights(model) + attention) / seconds / rate
        print(
            f"Prefill       {seconds * 1e3:.0f} ms for {prefill} tokens, {share:.0%} of the matmul rate (75%)"
        )

        speed = options.requests * 2 * length / arrivals(engine, options.requests, length, length)[-1]
        print(f"Offline       {speed:,.0f} tok/s, in and out (25,000)")

    start = perf_counter()
    with closing(BareEngine(config)):
        print(f"Ready         {perf_counter() - start:.1f} s, with the dummy weights (15 s without weights)")


if __name__ == "__main__":
    main()
