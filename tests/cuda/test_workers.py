"""Real worker processes. They share one card, unless a layout is for NCCL."""

import os
from contextlib import closing

import psutil
import pytest
import torch
from cuda_values import MOE
from rigs import GPT2, LLAMA, TOLERANCE, by_request, dummy_config, prompts, scored, worst_error

from yoke.bench.bare import BareEngine

pytestmark = pytest.mark.triton


LAYOUTS = {
    "tp3": {"tensor_parallel_size": 3, "node_devices": 3},  # one rank has no heads and no experts
    "pp2": {"pipeline_parallel_size": 2, "node_devices": 2},
}
if os.environ.get("YOKE_TEST_GPU") and torch.cuda.device_count() > 1:
    LAYOUTS |= {"tp2-nccl": {"tensor_parallel_size": 2}, "pp2-nccl": {"pipeline_parallel_size": 2}}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_several_ranks(tmp_path, dtype, layout):
    shape = MOE if "tensor_parallel_size" in layout else LLAMA
    config = dummy_config(tmp_path, shape, dtype=dtype, distributed_executor_backend="mp", **layout)
    requests = scored(prompts(2, 1))
    with closing(BareEngine(config)) as engine:
        outputs = by_request(engine.stream(requests, 2))
    assert worst_error(config, tmp_path, requests, outputs) < TOLERANCE[dtype]


def test_a_killed_worker_is_replaced(card, tmp_path, dtype):
    config, requests = dummy_config(tmp_path, GPT2, dtype=dtype), scored(prompts(3))
    with closing(BareEngine(config)) as engine:
        [worker] = workers()
        # A GPU must have enough left to do that the kill lands inside the reply.
        stream = engine.stream(requests, length := 200 if card.device.type == "cuda" else 6)
        updates = [next(stream)]
        worker.kill()
        outputs = by_request([*updates, *stream])
        assert workers() not in ([], [worker])
    assert len(outputs[0][0]) == length
    assert worst_error(config, tmp_path, requests, outputs) < TOLERANCE[dtype]


def workers():
    return [child for child in psutil.Process().children() if "yoke.worker" in child.cmdline()]
