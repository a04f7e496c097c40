"""`yoke bench latency` and `throughput`: the engine in this process, with no HTTP."""

import asyncio
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random
from time import perf_counter

import uvloop

from yoke.bench.load import Run, Timing, run_waves
from yoke.bench.settings import Latency, Prompts, Throughput
from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.frontend.async_frontend import AsyncFrontend
from yoke.frontend.params import SamplingParams
from yoke.hub import SHAPES


def measure_engine(config: EngineConfig, plan: Latency | Throughput, prompts: Prompts) -> Run:
    params = SamplingParams(
        max_tokens=prompts.output_len, ignore_eos=True, temperature=prompts.temperature, top_p=prompts.top_p
    )
    waves = (
        [[0.0] * plan.batch_size] * plan.num_iters
        if isinstance(plan, Latency)
        else [[0.0] * plan.num_prompts]
    )
    random = Random(config.seed)
    if config.model in SHAPES and not Path(config.model).is_dir():
        config = replace(config, load_format="dummy")
    frontend = AsyncFrontend(config)

    async def send(timing: Timing) -> None:
        prompt = random.choices(range(frontend.validator.vocab_size), k=prompts.input_len)
        news = asyncio.Event()
        generation = frontend.submit(frontend.validator.requests([prompt], params), news, stream=True)
        timing.input_tokens = len(prompt)
        while not generation.done:
            await news.wait()
            news.clear()
            timing.arrivals.append(perf_counter())
            timing.output_tokens += sum(len(delta.tokens) for delta in generation.take())
        if generation.error:
            raise generation.error

    async def measure() -> Run:
        await send(Timing())  # the first request pays for cold caches
        return await run_waves(send, waves, config.max_num_queued_reqs)

    with closing(frontend.engine):
        frontend.wait_ready()
        if (length := prompts.input_len + prompts.output_len) > frontend.validator.max_model_len:
            raise StartError(
                f"--input-len and --output-len add up to {length} tokens, but the model's context is "
                f"{frontend.validator.max_model_len}."
            )
        return uvloop.run(measure())
