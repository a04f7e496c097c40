"""A model split over ranks that are threads of this process, which spares each rank a worker's start."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch
from checkpoints import random_prompts
from oracle import exact_logprobs
from rigs import Rig, open_backend, scored

from yoke.backends.cpu.backend import CpuBackend
from yoke.backends.network import Network
from yoke.cluster.plan import Device, make_plan
from yoke.config import EngineConfig
from yoke.model_config import read_model_config
from yoke.protocol import Allocate, Load
from yoke.shard import Place
from yoke.worker.runner import Runner
from yoke.worker.service import load_decoder

_SIZES = {"block_size": 48, "num_gpu_blocks_override": 40, "max_num_seqs": 8, "max_num_batched_tokens": 231}


class _Runners(list):
    def launch(self, step):
        with ThreadPoolExecutor(len(self)) as pool:
            first, *others = pool.map(lambda runner: runner.launch(step), self)
        for launch in others:
            launch.finish()
        return first


class Ranks(Rig):
    """`tp` ranks of the `cpu` back end, or with dtype="float32", one of the reference."""

    def __init__(self, folder, tp=1, **settings):
        config = self._config = EngineConfig(model=str(folder), **_SIZES | settings)
        model = self.model = read_model_config(folder, config)
        load = Load(config, model, make_plan(model, [Device(0, 1)] * tp, 1))
        sizes = Allocate(config.num_gpu_blocks_override, min(1024, model.max_positions))
        self.runner, unread = _Runners(), []
        with open(os.memfd_create("ranks"), "wb") as memory:
            memory.truncate(2**34)
            for rank in range(tp):
                place = Place(load.plan, rank)
                if config.float32:
                    backend, _ = open_backend(config, model, None)
                else:
                    backend = CpuBackend(model, place, 1, memory.fileno(), Network())
                decoder, left = load_decoder(load, place, folder, backend, lambda: None)
                self.runner.append(Runner(backend, decoder, place, load, sizes))
                unread.append(set(left))
        self.unread = sorted(set.intersection(*unread))

    def logprobs(self, prompts, new_tokens=8):
        """For each prompt, its tokens with those that follow, and the logprob of each but the first."""
        outputs = self.generate(scored(prompts), new_tokens, depth=1)
        return [
            (prompt + tokens, torch.tensor([score.logprob for score in scores]))
            for prompt, (tokens, scores) in zip(prompts, outputs, strict=True)
        ]

    def mean_error(self, oracle, lengths=(200, 2, 37)):
        """Against transformers on the folder `oracle`: over prompts, or over new tokens if that is more."""
        assert self.unread == []
        prompts = [prompt["prompt_token_ids"] for prompt in random_prompts(*lengths)]
        errors = [
            (got - exact_logprobs(oracle, tokens)).abs().tensor_split([length - 1])
            for length, (tokens, got) in zip(lengths, self.logprobs(prompts), strict=True)
        ]
        return torch.stack([torch.cat(part).mean() for part in zip(*errors, strict=True)]).max().item()
