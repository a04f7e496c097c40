"""A worker's parts and a scheduler in this process, on dummy weights or real ones. It needs no tokenizer."""

import json
import random
from collections import deque
from dataclasses import replace

from yoke.backends.collectives import Staged
from yoke.backends.network import Network
from yoke.backends.reference.backend import ReferenceBackend
from yoke.cluster.plan import Device, make_plan
from yoke.config import EngineConfig
from yoke.core.messages import Add
from yoke.core.scheduler import Scheduler
from yoke.model_config import read_model_config
from yoke.protocol import Allocate, Load
from yoke.sampling import Sampler
from yoke.shard import Place
from yoke.worker.runner import Runner
from yoke.worker.service import load_decoder

CPU = object()  # in place of a card
VOCAB = 517
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "num_hidden_layers": 2,
    "hidden_size": 138,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 80,
    "intermediate_size": 100,
    "attention_bias": True,
    "mlp_bias": True,
}
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": VOCAB,
    "n_positions": 256,
    "n_layer": 1,
    "n_embd": 96,
    "n_head": 2,
}
SMALL = {
    "max_model_len": 256,
    "block_size": 16,
    "num_gpu_blocks_override": 64,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
}


def dummy_config(folder, shape, **settings):
    (folder / "config.json").write_text(json.dumps(shape))
    return EngineConfig(model=str(folder), load_format="dummy", device="cuda", **SMALL | settings)


def host_rig(folder, card=None, **settings):
    """On a checkpoint's own weights, with the reference back end or `CPU`."""
    settings = SMALL | {"max_num_batched_tokens": 77} | settings
    return Rig(EngineConfig(model=str(folder), **settings), folder, card)


def prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(VOCAB), k=length) for length in lengths]


def open_backend(config, model, card):
    """One rank with the whole model. With no card, the reference back end, and with CPU, the `cpu` one."""
    place = Place(make_plan(model, [Device(0, 1)], 1), 0)
    alone = Staged(place, None, "")
    if card is None:
        return ReferenceBackend(model, place, alone), place
    if card is CPU:
        from yoke.backends.cpu.backend import CpuBackend  # a machine with a GPU may lack Numba

        return CpuBackend(model, place, 1, -1, Network()), place
    # Late, as Triton decides at import whether its kernels are interpreted.
    from yoke.backends.cuda.backend import CudaBackend

    return CudaBackend(config, model, place, card, alone), place


class Rig:
    def __init__(self, config, folder, card):
        model = read_model_config(folder, config)
        self.backend, place = open_backend(config, model, card)
        load, sizes = Load(config, model, place.plan), Allocate(config.num_gpu_blocks_override, 256)
        self.decoder, self.unread = load_decoder(load, place, folder, self.backend, lambda: None)
        self.room = self.backend.room(self.decoder)
        self._config, self.runner = config, Runner(self.backend, self.decoder, place, load, sizes)

    def generate(self, requests, max_tokens, depth=2):
        """Each request's updates, with `depth` steps launched before the first of them is finished."""
        scheduler, flights = Scheduler(self._config), deque()
        scheduler.begin(self._config.num_gpu_blocks_override, 1, self._config.max_num_batched_tokens)
        for index, (prompt, sampler) in enumerate(requests):
            scheduler.add(Add(index, prompt, max_tokens + index, sampler))
        updates = []
        while scheduler.requests:
            while len(flights) < depth and (flight := scheduler.schedule()):
                flights.append((flight, self.runner.launch(flight.step(0))))
            flight, launch = flights.popleft()
            updates += [(update.request_id, update) for update in scheduler.retire(flight, launch.finish())]
        return by_request(updates)


def by_request(updates):
    """For each request, its tokens and all its scores."""
    outputs = {}
    for index, update in updates:
        assert update.error is None, update.error
        tokens, scores = outputs.setdefault(index, ([], []))
        tokens += update.tokens
        scores += (update.prompt_scores or []) + (update.scores or [])
    return [outputs[index] for index in sorted(outputs)]


def scored(prompt_lists, **settings):
    return [(prompt, Sampler(seed=1, logprobs=1, prompt_logprobs=1, **settings)) for prompt in prompt_lists]


def worst_error(config, folder, requests, outputs):
    """Of any logprob, against the reference back end on the same tokens."""
    reference = Rig(replace(config, tensor_parallel_size=1, pipeline_parallel_size=1), folder, None)
    errors = []
    for (prompt, _), (tokens, scores) in zip(requests, outputs, strict=True):
        [(_, expected)] = reference.generate(scored([prompt + tokens]), 0, depth=1)
        for got, exact in zip(scores, expected, strict=True):
            errors += [abs(got.logprob - exact.logprob), abs(got.top_logprobs[0] - exact.top_logprobs[0])]
    assert all(error >= 0 for error in errors)  # `max` would overlook NaN
    return max(errors)


TOLERANCE = {"float16": 0.02, "bfloat16": 0.15}
