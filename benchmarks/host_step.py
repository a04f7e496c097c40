"""The host's work for one decode step on the CUDA back end. It needs no GPU.

The real scheduler, messages, runner and back end run with two steps in flight, on a card that does
nothing. So the figures leave out the sockets, Triton's launcher and the driver's calls.
"""

import argparse
import random
import statistics
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from unittest import mock

import msgspec
import torch
import triton

from yoke.backends.collectives import open_collectives
from yoke.backends.cuda.backend import CudaBackend
from yoke.backends.cuda.card import Interpreter, Output
from yoke.backends.network import Rendezvous
from yoke.cluster.plan import Device, make_plan
from yoke.config import EngineConfig
from yoke.core.messages import Add
from yoke.core.scheduler import Scheduler
from yoke.hub import SHAPES
from yoke.model_config import read_model_config
from yoke.protocol import HEADER, Allocate, Load, Step, StepResult, frame
from yoke.sampling import Sampler
from yoke.shard import Place
from yoke.worker.runner import Runner
from yoke.worker.service import load_decoder


class IdleCard(Interpreter):
    processors = 132

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(tensor)

    def capture(self, run: Callable[[], Output]) -> Callable[[], Output]:
        output = run()
        return lambda: output


def open_runner(config: EngineConfig, sizes: Allocate) -> Runner:
    # Copies that torch would queue on a card run here, so they are made trivially small.
    small = {"layers": 1, "width": 2, "head_size": 2, "mlp_width": 2, "vocab_size": 16}
    model = msgspec.structs.replace(read_model_config(SHAPES["Llama-3.1-8B"], EngineConfig()), **small)
    place, card, notices = Place(make_plan(model, [Device(0, 1)], 1), 0), IdleCard(), dict[str, bytes]()
    rendezvous = Rendezvous(notices.__setitem__, notices.__getitem__)
    backend = CudaBackend(
        config, model, place, card, open_collectives(place, card.device, True, rendezvous, "")
    )
    load = Load(config, model, place.plan)
    return Runner(backend, load_decoder(load, place, Path(), backend, lambda: None)[0], place, load, sizes)


def measure(requests: int, steps: int) -> tuple[list[float], list[float]]:
    """Seconds in the core and in the worker, for each step in which all the requests decode."""
    config = EngineConfig(load_format="dummy", max_num_seqs=requests, max_num_batched_tokens=2048)
    context = 2 * (256 + steps)
    sizes = Allocate(requests * -(-context // config.block_size), context)
    runner, scheduler = open_runner(config, sizes), Scheduler(config)
    scheduler.begin(sizes.blocks, 1, config.max_num_batched_tokens)
    for index in range(requests):
        prompt = random.choices(range(16), k=random.randrange(192, 256))
        scheduler.add(Add(index, prompt, context - len(prompt), Sampler(seed=index, top_p=0.9)))

    step_decoder, result_decoder = msgspec.msgpack.Decoder(Step), msgspec.msgpack.Decoder(StepResult)
    flights, launches, core, worker = deque(), deque(), [], []
    while len(core) < steps:
        start = perf_counter()
        flights.append(flight := scheduler.schedule())
        message = frame(flight.step(0))
        scheduler.masks.collect()
        sent = perf_counter()
        launches.append(runner.launch(step_decoder.decode(message[HEADER.size :])))
        if len(launches) < 2:
            continue
        message = frame(launches.popleft().finish())
        answered = perf_counter()
        scheduler.retire(flights.popleft(), result_decoder.decode(message[HEADER.size :]))
        if flight.tokens == len(flight.chunks) == requests:
            core.append(sent - start + perf_counter() - answered)
            worker.append(answered - sent)
    return core, worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with (
        mock.patch.object(triton.KernelInterface, "__getitem__", lambda *_: lambda *args, **options: None),
        mock.patch("torch.nn.functional.linear", lambda x, weight, bias: x.new_empty(len(x), len(weight))),
    ):
        core, worker = measure(options.requests, options.steps)
    print(f"A decode step of {options.requests} requests, median of {options.steps}:")
    for name, seconds in (
        ("Core", core),
        ("Worker", worker),
        ("Both", map(sum, zip(core, worker, strict=True))),
    ):
        print(f"{name:8}{statistics.median(seconds) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
