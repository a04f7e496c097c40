"""The worker's process: `python -m yoke.worker SOCKET_DESCRIPTOR`."""

import gc
import importlib
import os
import sys
import traceback
from pathlib import Path

import torch

from yoke.backends.base import Backend
from yoke.errors import StartError
from yoke.layers.checkpoint import Checkpoint
from yoke.layers.context import Context
from yoke.layers.decoder import Decoder
from yoke.protocol import Allocate, Failed, Load, Loaded, Loading, Ready, Step
from yoke.resources import free_memory
from yoke.worker.link import Link
from yoke.worker.runner import Runner


def open_backend(load: Load) -> Backend:
    torch.set_num_threads(load.threads)
    if load.config.dtype in ("float32", "float"):
        from yoke.backends.reference import ReferenceBackend

        return ReferenceBackend()
    from yoke.backends.cpu.backend import CpuBackend

    return CpuBackend(load.model, load.threads)


def serve(link: Link) -> None:
    load = link.receive(Load)
    checkpoint = Checkpoint(Path(load.folder))
    backend = open_backend(load)
    context = Context(load.model, load.shard, checkpoint, backend)
    family = importlib.import_module(f"yoke.models.{load.model.family}")
    decoder = Decoder(context, family.blueprint(context), lambda layers: link.send(Loading(layers)))
    link.send(Loaded(free_memory(), decoder.token_bytes, sorted(checkpoint.unread)))

    runner = Runner(backend, decoder, load, link.receive(Allocate))
    gc.freeze()  # a full collection would walk all of torch and Numba in the middle of a step
    link.send(Ready(backend.description))
    while True:
        link.send(runner.run(link.receive(Step)))


def main() -> None:
    link = Link(int(sys.argv[1]))
    try:
        serve(link)
    except StartError as error:
        link.send(Failed(str(error)))
    except Exception as error:
        traceback.print_exc()
        link.send(Failed(f"A worker failed with {type(error).__name__}: {error}"))
    os._exit(1)


if __name__ == "__main__":
    main()
