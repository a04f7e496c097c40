"""The CUDA back end on one card, against that card's measured copy bandwidth and matmul rate.

Each model runs in each format, on dummy weights.
"""

import argparse
import random
import statistics
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from time import perf_counter

import torch

from yoke.backends.cuda.card import Card, open_card
from yoke.bench.bare import BareEngine
from yoke.config import EngineConfig
from yoke.model_config import ModelConfig
from yoke.sampling import Sampler

# The second has the layers of Qwen3-30B-A3B, but 16 of its 48, so that it fits a card of 40 GB.
MODELS = ["Llama-3.1-8B", str(Path(__file__).with_name("experts"))]
BITS = {"bf16": (16, 16), "int8": (8, 8), "fp8": (8, 8), "awq": (4, 16)}  # of the layers, and of the LM head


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


def active_weights(model: ModelConfig) -> int:
    """Those of the layers that one token is multiplied by."""
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    dense = (2 + model.gated_mlp) * model.mlp_width
    total = model.layers * (attention + dense)
    if moe := model.moe:
        total += len(moe.layers) * (3 * moe.chosen * moe.width + moe.experts - dense)
    return total * model.width


def token_bytes(model: ModelConfig, form: str) -> float:
    """Of weights, that decoding one token reads. A group of 128 codes has 4 bytes beside them."""
    layers, head = (bits / 8 + (bits < 16) * 4 / 128 for bits in BITS[form])
    return layers * active_weights(model) + head * model.vocab_size * model.width


def arrivals(engine: BareEngine, requests: int, prompt: int, reply: int) -> list[float]:
    """Seconds from sending fresh greedy requests to each of their tokens."""
    tokens = range(engine.model.vocab_size)
    batch = [(random.choices(tokens, k=prompt), Sampler(temperature=0)) for _ in range(requests)]
    start = perf_counter()
    return [perf_counter() - start for _ in engine.stream(batch, reply)]


def measure(name: str, form: str, options: argparse.Namespace, bandwidth: float, rate: float) -> None:
    prefill, length = options.prefill, options.length
    config = EngineConfig(
        model=name,
        load_format="dummy",
        quantization=None if form == "bf16" else form,
        device="cuda",
        speculation=False,  # dummy weights repeat themselves, which would flatter it
        max_model_len=max(prefill + 1, 2 * length),
        max_num_batched_tokens=prefill,
        max_num_seqs=min(options.requests, 512),
    )
    print(f"\nModel         {name} in {form}", flush=True)
    start = perf_counter()
    with closing(BareEngine(config)) as engine:
        ready, model = perf_counter() - start, engine.model
        times = arrivals(engine, 1, length, length)
        speed = (len(times) - 1) / (times[-1] - times[0])
        share = speed * token_bytes(model, form) / bandwidth
        print(f"One request   {speed:.1f} tok/s, {share:.0%} of the copy bandwidth")

        seconds = statistics.median(arrivals(engine, 1, prefill, 1)[0] for _ in range(3))
        attention = 2 * prefill**2 * model.layers * model.heads * model.head_size  # the causal half
        share = (2 * prefill * active_weights(model) + attention) / seconds / rate
        print(f"Prefill       {seconds * 1e3:.0f} ms for {prefill} tokens, {share:.0%} of the matmul rate")

        speed = options.requests * 2 * length / arrivals(engine, options.requests, length, length)[-1]
        print(f"Offline       {speed:,.0f} tok/s, in and out")
    print(f"Ready         {ready:.1f} s, with the dummy weights and any kernels that were not cached")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", nargs="+", default=MODELS, help="built-in shapes, or folders with a config"
    )
    parser.add_argument("--formats", nargs="+", default=list(BITS), choices=BITS, help="of the weights")
    parser.add_argument("--prefill", type=int, default=8192, help="tokens in the long prompt")
    parser.add_argument("--requests", type=int, default=1000, help="in the offline run")
    parser.add_argument("--length", type=int, default=256, help="tokens in any other prompt, and in a reply")
    parser.add_argument("--matrix", type=int, default=8192, help="side of the matrices that measure the card")
    options = parser.parse_args()

    card = open_card(0, pinned=False)
    bandwidth, rate = ceilings(card, options.matrix)
    torch.cuda.empty_cache()
    print(f"Card          {card.name}")
    print(f"Copy          {bandwidth / 1e12:.2f} TB/s")
    print(f"Matmul        {rate / 1e12:.0f} TFLOP/s in bfloat16")
    for name in options.model:
        for form in options.formats:
            measure(name, form, options, bandwidth, rate)


if __name__ == "__main__":
    main()
