"""A worker's life: load its shard, take its cache, then run steps."""

import gc
import importlib
import os
from collections.abc import Callable
from pathlib import Path

from yoke.backends.base import Backend
from yoke.layers.checkpoint import Checkpoint, DummyCheckpoint
from yoke.layers.context import Context
from yoke.layers.decoder import Decoder
from yoke.protocol import Allocate, Load, Loaded, Loading, Proceed, Ready, Station
from yoke.shard import Place
from yoke.worker.link import Link
from yoke.worker.opening import Opening
from yoke.worker.runner import Runner
from yoke.worker.steps import Steps


def serve(link: Link, station: Station) -> None:
    load = link.receive(Load)
    place = Place(load.plan, station.rank)
    backend = Opening(link, station, load, place).backend()
    link.receive(Proceed)
    decoder, unread = load_decoder(load, place, Path(station.folder), backend, lambda: link.send(Loading()))
    link.send(Loaded(*backend.room(decoder), decoder.token_bytes, unread))

    runner = Runner(backend, decoder, place, load, link.receive(Allocate))
    gc.freeze()  # a full collection would walk all of torch and Numba in the middle of a step
    gc.enable()
    link.progress = lambda: backend.progress
    link.send(Ready(backend.description, os.getpid()))
    Steps(link, backend, runner, reports=place.speaks and not place.after).run()


def load_decoder(
    load: Load, place: Place, folder: Path, backend: Backend, progress: Callable[[], None]
) -> tuple[Decoder, list[str]]:
    """This rank's part of the model, and the checkpoint's tensors that it did not need."""
    checkpoint = DummyCheckpoint() if load.config.load_format == "dummy" else Checkpoint(folder)
    context = Context(load.model, place.shard, checkpoint, backend, place.rank)
    family = importlib.import_module(f"yoke.models.{load.model.family}")
    return Decoder(context, family.blueprint(context), progress), sorted(checkpoint.unread)
