"""Both forms, with a thread for each rank. Gloo stands in for NCCL, whose interface it shares."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock

import pytest
import torch
from torch.distributed import PrefixStore, ProcessGroupGloo

from yoke.backends import collectives
from yoke.backends.network import Rendezvous
from yoke.shard import Place, Plan, Span

pytestmark = pytest.mark.triton

PLAN = Plan([None] * 6, [0] * 6, [None] * 6, [Span(0, 3), Span(3, 4), Span(4, 6)])


def connect_gloo(rendezvous, name, ranks, rank, device):
    options = ProcessGroupGloo._Options()
    options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return ProcessGroupGloo(PrefixStore(name, rendezvous), ranks.index(rank), len(ranks), options)


@pytest.mark.parametrize("staged", [True, False])
def test_collectives_on_uneven_stages(monkeypatch, staged):
    monkeypatch.setattr(collectives, "_connect", connect_gloo)
    notices, lock = defaultdict(Future), Lock()

    def notice(key):
        with lock:
            return notices[key]

    def run(rank):
        place = Place(PLAN, rank)
        rendezvous = Rendezvous(
            lambda key, value: notice(key).set_result(value), lambda key: notice(key).result(30)
        )
        links = collectives.open_collectives(place, torch.device("cpu"), staged, rendezvous, "127.0.0.1")
        total, first, stream = (torch.full((2, 3), rank + 1, dtype=torch.bfloat16) for _ in range(3))
        gathered = links.all_gather(total).clone()
        links.all_reduce(total)
        links.broadcast(first)
        if place.before:
            links.receive(stream)
        if place.after:
            links.send(stream * 2)
        return links, [tensor[..., 1, 2].tolist() for tensor in (gathered, total, first, stream)]

    with ThreadPoolExecutor(6) as pool:
        results = [values for _, values in list(pool.map(run, range(6)))]
    assert results == [
        *([[1, 2, 3], 6, 1, own] for own in (1, 2, 3)),
        [[4], 4, 4, 2],
        *[[[5, 6], 11, 5, 4]] * 2,
    ]
