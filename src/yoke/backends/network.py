"""Tensors between ranks that share no memory, through `torch.distributed`."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from numpy.typing import NDArray
from torch.distributed.distributed_c10d import ProcessGroupGloo, Store

from yoke.errors import EngineError, StartError

Parcels = Mapping[int, Sequence[torch.Tensor | NDArray[Any]]]  # contiguous, by the other rank

NEVER = timedelta(days=1)  # the core tells a hang from a long step, and ends all ranks together


class Rendezvous(Store):
    """Ranks find one another through the core, so no store listens on a port."""

    def __init__(self, post: Callable[[str, bytes], None], read: Callable[[str], bytes]) -> None:
        super().__init__()
        self._post, self._read = post, read

    def set(self, key: str, value: Any) -> None:
        self._post(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._read(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._read(key)

    def check(self, keys: list[str]) -> bool:
        """Only NCCL's monitor thread asks, to learn of another rank's failure. That is the core's job."""
        return False


class Network:
    def connect(self, rendezvous: Rendezvous, rank: int, ranks: int, address: str) -> None:
        """Gloo listens on `address` alone. Left to itself, it would go by the host's name."""
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=address)], NEVER
        self._rendezvous = rendezvous  # the group does not keep its Python half alive
        try:
            self._group = gloo(rendezvous, rank, ranks, options)
        except RuntimeError as error:
            raise StartError(
                f"The worker at {address} cannot connect to the others: {error}", "peer-port-blocked"
            ) from None

    def exchange(self, *, sends: Parcels | None = None, receives: Parcels | None = None) -> None:
        """All the transfers at once. Two ranks must list what passes between them in the same order."""
        try:
            transfers = [
                getattr(self._group, direction)([tensor], rank, tag)
                for direction, parcels in (("recv", receives or {}), ("send", sends or {}))
                for rank, parcel in parcels.items()
                for tag, tensor in enumerate(map(torch.as_tensor, parcel))
                if tensor.numel()
            ]
            for transfer in transfers:
                transfer.wait()
        except RuntimeError as error:
            raise EngineError(f"A worker lost its connection to another: {error}") from None
