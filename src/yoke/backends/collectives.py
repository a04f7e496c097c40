"""Tensors between ranks: through NCCL, or staged through the hosts' memory."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions
from torch.distributed import distributed_c10d as c10d

from yoke.backends.network import NEVER, Network, Rendezvous
from yoke.errors import EngineError, StartError
from yoke.shard import Place


class Collectives(ABC):
    """Every rank of a stage makes the same calls, on contiguous tensors of the same shapes."""

    capturable: bool  # calls only queue work on the card, so a CUDA graph can hold them

    def __init__(self, place: Place) -> None:
        self._place = place
        self._alone = len(place.stage) == 1

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum over the stage, in place."""
        if not self._alone:
            self._all_reduce(tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[ranks of the stage, *shape]."""
        return tensor[None] if self._alone else self._all_gather(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """From the stage's first rank, in place."""
        if not self._alone:
            self._broadcast(tensor)

    def send(self, tensor: Tensor) -> None:
        """The first rank's tensor, to the stage after."""
        if self._place.speaks:
            self._send(tensor)

    def receive(self, tensor: Tensor) -> None:
        """From the stage before. One copy crosses between the stages, where links are slowest."""
        if self._place.speaks:
            self._receive(tensor)
        self.broadcast(tensor)

    @abstractmethod
    def _all_reduce(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def _all_gather(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def _broadcast(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def _send(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def _receive(self, tensor: Tensor) -> None: ...


def open_collectives(
    place: Place, device: torch.device, staged: bool, rendezvous: Rendezvous, address: str
) -> Collectives:
    """All ranks call this together. Nothing is read from the rendezvous once it has returned."""
    return Staged(place, rendezvous, address) if staged else Nccl(place, device, rendezvous)


class Nccl(Collectives):
    """One communicator for each stage of several ranks, and one that joins the stages' first ranks."""

    capturable = True

    def __init__(self, place: Place, device: torch.device, rendezvous: Rendezvous) -> None:
        super().__init__(place)
        self._rendezvous = rendezvous  # a group does not keep its store's Python half alive
        speakers = [stage.start for stage in place.plan.stages]
        if not self._alone:
            self._stage = _connect(rendezvous, f"stage-{place.index}", list(place.stage), place.rank, device)
        if place.speaks and len(speakers) > 1:
            self._pipeline = _connect(rendezvous, "pipeline", speakers, place.rank, device)

    def _all_reduce(self, tensor: Tensor) -> None:
        _in_stream(self._stage.allreduce, c10d.AllreduceOptions(), [tensor])

    def _all_gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty(len(self._place.stage), *tensor.shape)
        _in_stream(self._stage._allgather_base, AllgatherOptions(), gathered.view(-1), tensor.view(-1))
        return gathered

    def _broadcast(self, tensor: Tensor) -> None:
        _in_stream(self._stage.broadcast, c10d.BroadcastOptions(), [tensor])

    def _send(self, tensor: Tensor) -> None:
        self._pipeline.send([tensor], self._place.index + 1, 0).wait()  # the stream waits, not the host

    def _receive(self, tensor: Tensor) -> None:
        self._pipeline.recv([tensor], self._place.index - 1, 0).wait()


def _connect(rendezvous: Rendezvous, name: str, ranks: Sequence[int], rank: int, device: torch.device) -> Any:
    if not c10d.is_nccl_available():
        raise StartError("This build of torch has no NCCL.", "library-mismatch")
    # Sends and receives share the group's one communicator, in order. That is wanted here.
    os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
    nccl: Any = c10d.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout, options.group_name, options.global_ranks_in_group = NEVER, name, list(ranks)
    try:
        group = nccl(c10d.PrefixStore(name, rendezvous), ranks.index(rank), len(ranks), options)
        group.eager_connect_single_device(device)
    except RuntimeError as error:
        raise EngineError(f"NCCL cannot connect worker {rank} to the others: {error}") from None
    return group


def _in_stream(collective: Any, options: Any, *tensors: Tensor | list[Tensor]) -> None:
    """Queue a collective on the current stream, which saves a hop to NCCL's own stream and back."""
    options.asyncOp = False
    if (work := collective(*tensors, options)) is not None:
        work.wait()


class Staged(Collectives):
    """Each call waits for the card and copies through pageable memory, so ranks may share a card."""

    def __init__(self, place: Place, rendezvous: Rendezvous, address: str) -> None:
        super().__init__(place)
        self._others = [rank for rank in place.stage if rank != place.rank]
        self._network = Network()
        ranks = len(place.plan.shards)
        self.capturable = ranks == 1
        if ranks > 1:
            self._network.connect(rendezvous, place.rank, ranks, address)

    def _all_reduce(self, tensor: Tensor) -> None:
        # In the order of rank, so that every rank gets the same bits.
        tensor.copy_(functools.reduce(torch.add, self._all_gather(tensor).float()))

    def _all_gather(self, tensor: Tensor) -> Tensor:
        stage = self._place.stage
        gathered = torch.empty(len(stage), *tensor.shape, dtype=tensor.dtype)
        own = gathered[self._place.rank - stage.start].copy_(tensor)
        self._network.exchange(
            sends={rank: [own] for rank in self._others},
            receives={rank: [gathered[rank - stage.start]] for rank in self._others},
        )
        return gathered.to(tensor.device)

    def _broadcast(self, tensor: Tensor) -> None:
        if self._place.speaks:
            self._give(tensor, self._others)
        else:
            self._take(tensor, self._place.stage.start)

    def _send(self, tensor: Tensor) -> None:
        assert self._place.after
        self._give(tensor, [self._place.after.start])

    def _receive(self, tensor: Tensor) -> None:
        assert self._place.before
        self._take(tensor, self._place.before.start)

    def _give(self, tensor: Tensor, ranks: Sequence[int]) -> None:
        self._network.exchange(sends=dict.fromkeys(ranks, (tensor.cpu(),)))

    def _take(self, tensor: Tensor, rank: int) -> None:
        staging = torch.empty_like(tensor, device="cpu")
        self._network.exchange(receives={rank: [staging]})
        tensor.copy_(staging)
