"""The tape's collectives on plain tensors, so that the pre-flight can try them as it does a GPU's."""

import msgspec
import numpy as np
import torch
from torch import Tensor

from yoke.backends.collectives import Collectives
from yoke.backends.cpu.arena import Arena
from yoke.backends.cpu.peers import Peers
from yoke.backends.cpu.tape import Tape
from yoke.backends.cpu.team import Team
from yoke.backends.network import Network
from yoke.shard import Place, Span


class Trial(Collectives):
    """Tensors are [up to `rows`, `width`] of float32. Only the stage's first rank gets a whole gather."""

    capturable = False

    def __init__(
        self, place: Place, rows: int, width: int, common: Arena, team: Team, network: Network
    ) -> None:
        super().__init__(place)
        # To gather a tensor is to gather the logits of a vocabulary in which each rank has `width` tokens.
        shards = [
            msgspec.structs.replace(place.plan.shards[rank], vocab=Span(index, index + 1).times(width))
            for stage in place.plan.stages
            for index, rank in enumerate(stage)
        ]
        even = Place(msgspec.structs.replace(place.plan, shards=shards), place.rank)
        logits = (rows, width * max(map(len, place.plan.stages)))
        self._team, self._peers = team, Peers(even, (rows, width), logits, common, team, network)
        self._summing, self._gathering = Tape(Arena()), Tape(Arena())
        self._stream = self._summing.buffer(rows, width, np.float32, np.zeros(1, np.int64))
        with self._peers.summing(self._summing, self._stream, add=False) as self._part:
            pass
        self._peers.meet(self._summing)
        with self._peers.gathering(self._gathering, self._stream.count) as self._share:
            pass

    def receive(self, tensor: Tensor) -> None:
        self._receive(tensor)  # every rank of the stage reads it from the board

    def _all_reduce(self, tensor: Tensor) -> None:
        self._stream.count[0] = len(tensor)
        self._part.array[: len(tensor)] = tensor
        self._team.replay(self._summing)
        tensor.numpy()[:] = self._stream.array[: len(tensor)]

    def _all_gather(self, tensor: Tensor) -> Tensor:
        (rows, width), ranks = tensor.shape, len(self._place.stage)
        self._stream.count[0] = rows
        self._share.array[:rows, :width] = tensor
        self._team.replay(self._gathering)
        return (
            torch.tensor(self._peers.logits[:rows, : ranks * width]).view(rows, ranks, width).transpose(0, 1)
        )

    def _broadcast(self, tensor: Tensor) -> None:
        tensor.numpy()[:] = self._peers.share(tensor.numpy())

    def _send(self, tensor: Tensor) -> None:
        self._stream.count[0], self._stream.array[: len(tensor)] = len(tensor), tensor
        self._peers.send(self._stream)

    def _receive(self, tensor: Tensor) -> None:
        self._stream.count[0] = len(tensor)
        self._peers.receive(self._stream)
        tensor.numpy()[:] = self._stream.array[: len(tensor)]
