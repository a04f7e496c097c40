"""Opens a worker's device and its collectives, and proves them."""

from dataclasses import replace

import numpy as np
import torch

from yoke.backends.base import Backend
from yoke.backends.collectives import Collectives, open_collectives
from yoke.backends.network import Network, Rendezvous
from yoke.protocol import Load, Probing, Proved, Station
from yoke.shard import Place
from yoke.workarounds import EAGER, STAGED
from yoke.worker import proof
from yoke.worker.link import Link

_FEW_ROWS = 8  # hosts treat all sizes alike, so a few rows prove as much as many
_PINNED_BYTES = 4 << 20
_CPU = torch.device("cpu")


class Opening:
    """Everything slow but harmless comes before `Probing`, as the core then allows only a short time."""

    def __init__(self, link: Link, station: Station, load: Load, place: Place) -> None:
        self._link, self._station, self._load, self._place = link, station, load, place
        self._rendezvous = Rendezvous(link.post_notice, link.read_notice)
        self._rows = proof.ROWS if load.measure or station.card is not None else _FEW_ROWS

    def backend(self) -> Backend:
        torch.set_num_threads(self._station.threads)
        if self._station.card is not None:
            return self._cuda()
        return self._reference() if self._load.config.float32 else self._cpu()

    def _cpu(self) -> Backend:
        from yoke.backends.cpu.backend import CpuBackend

        station, nodes, network = self._station, self._load.plan.nodes, Network()
        backend = CpuBackend(self._load.model, self._place, station.threads, station.memory, network)
        self._link.send(Probing("collectives"))
        if len(set(nodes)) > 1:  # one host needs only shared memory, and opens no port
            network.connect(self._rendezvous, station.rank, len(nodes), station.address)
        self._prove(backend.trial(self._rows, proof.WIDTH), _CPU)
        return backend

    def _reference(self) -> Backend:
        from yoke.backends.reference.backend import ReferenceBackend

        self._link.send(Probing("collectives"))
        collectives = open_collectives(self._place, _CPU, True, self._rendezvous, self._station.address)
        self._prove(collectives, _CPU)
        return ReferenceBackend(self._load.model, self._place, collectives)

    def _cuda(self) -> Backend:
        from yoke.worker.card import check_one_nccl, start_card

        load, staged = self._load, STAGED in self._load.workarounds
        index = start_card(self._station, load.workarounds)

        from yoke.backends.cuda import rowwise
        from yoke.backends.cuda.backend import CudaBackend
        from yoke.backends.cuda.card import open_card

        card = open_card(index, pinned=not staged)
        # Either of torch and Triton may make code that this card, or this driver, cannot run.
        rowwise.activate(torch.ones(1, 16, dtype=torch.float16, device=card.device), "silu", False).cpu()
        nccl = not staged and len(load.plan.shards) > 1
        self._link.send(Probing("connecting" if nccl else "collectives"))
        if nccl:
            check_one_nccl()
        address = self._station.address
        collectives = open_collectives(self._place, card.device, staged, self._rendezvous, address)
        self._link.send(Probing("collectives"))
        config = replace(load.config, enforce_eager=load.config.enforce_eager or EAGER in load.workarounds)
        # Steps pin some memory too, and NCCL must leave room for it.
        card.download(card.upload(np.zeros(_PINNED_BYTES, np.uint8)))
        self._prove(collectives, card.device, graphs=nccl and not config.enforce_eager)
        return CudaBackend(config, load.model, self._place, card, collectives)

    def _prove(self, collectives: Collectives, device: torch.device, *, graphs: bool = False) -> None:
        trial, several = proof.Proof(collectives, self._place, device), len(self._place.stage) > 1
        if len(self._load.plan.shards) > 1:
            trial.check_values(self._rows)
        if graphs:
            self._link.send(Probing("graphs"))
            trial.check_capture()
        self._link.send(Proved(trial.time_sums() if self._load.measure and several else []))
