"""A worker's life: load its shard, take its cache, then run steps."""

import gc
import importlib
import os
from pathlib import Path

import torch

from yoke.backends.base import Backend
from yoke.backends.network import Network, Rendezvous
from yoke.layers.checkpoint import Checkpoint
from yoke.layers.context import Context
from yoke.layers.decoder import Decoder
from yoke.protocol import Allocate, Load, Loaded, Loading, Ready, Station, Step
from yoke.resources import free_memory
from yoke.shard import Place
from yoke.worker.link import Link
from yoke.worker.runner import Runner


def serve(link: Link, station: Station) -> None:
    load = link.receive(Load)
    place = Place(load.plan, station.rank)
    checkpoint = Checkpoint(Path(station.folder))
    backend = _open_backend(link, station, load, place)
    context = Context(load.model, place.shard, checkpoint, backend)
    family = importlib.import_module(f"yoke.models.{load.model.family}")
    decoder = Decoder(context, family.blueprint(context), lambda: link.send(Loading()))
    link.send(Loaded(free_memory(), 0, decoder.token_bytes, sorted(checkpoint.unread)))

    runner = Runner(backend, decoder, place, load, link.receive(Allocate))
    gc.freeze()  # a full collection would walk all of torch and Numba in the middle of a step
    gc.enable()
    link.progress = lambda: backend.progress
    link.send(Ready(backend.description, os.getpid()))
    while True:
        result = runner.run(link.receive(Step))
        if place.speaks and not place.after:
            link.send(result)


def _open_backend(link: Link, station: Station, load: Load, place: Place) -> Backend:
    torch.set_num_threads(station.threads)
    network, nodes = Network(), load.plan.nodes
    # On one host, `cpu` needs only shared memory, and opens no port.
    if len(nodes if load.config.float32 else set(nodes)) > 1:
        network.connect(
            Rendezvous(link.post_notice, link.read_notice), station.rank, len(nodes), station.address
        )
    if load.config.float32:
        from yoke.backends.reference import ReferenceBackend

        return ReferenceBackend(load.model, place, network)
    from yoke.backends.cpu.backend import CpuBackend

    return CpuBackend(load.model, place, station.threads, station.memory, network)
