"""With this folder on PYTHONPATH, every process sees GPUs, faked where Yoke calls NVML and torch.

Kernels run in Triton's interpreter, and NCCL is played by gloo. $FAKE_GPUS is JSON: the number of `cards`,
and a list of `faults`.
"""

import contextlib
import json
import os
import sys
import time
from types import SimpleNamespace

import pynvml

SETUP = json.loads(os.environ["FAKE_GPUS"])
CURES = {"pinned": "NCCL_MAX_NCHANNELS", "hang": "NCCL_P2P_DISABLE"}
PINNED = (
    "NCCL error, unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed.\n"
    "Last error:\nError while creating shared memory segment /dev/shm/nccl-x (size 9637888)"
)


def has(fault):
    return fault in SETUP["faults"] and CURES.get(fault, "none") not in os.environ


def nvml_init():
    if has("mismatch"):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)


pynvml.nvmlInit, pynvml.nvmlShutdown = nvml_init, lambda: None
pynvml.nvmlDeviceGetCount = lambda: SETUP["cards"]
pynvml.nvmlDeviceGetHandleByIndex = lambda index: index + 1
pynvml.nvmlDeviceGetUUID = lambda handle: f"GPU-{handle - 1}"
pynvml.nvmlDeviceGetMigMode = lambda handle: [0, 0]
pynvml.nvmlDeviceGetName = lambda handle: "Fake"
pynvml.nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(free=2**30, total=2**30)
pynvml.nvmlSystemGetCudaDriverVersion = lambda: 11020 if has("old-driver") else 13000


def cuda_init():
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    if "GPU-1" in visible and (has("dead-card") or (has("spoiler") and len(visible) > 1)):
        raise RuntimeError("Unexpected error from cudaGetDeviceCount(). Error 2: out of memory")


def fake_torch():
    import torch
    from torch.distributed import distributed_c10d as c10d

    torch.cuda.init, torch.cuda.set_device = cuda_init, lambda index: None
    if not has("cpu-build"):
        torch.version.cuda = "13.0"
    capturing = []

    class Graph(list):
        def replay(self):
            for call in self:
                call()

    @contextlib.contextmanager
    def capture(graph, **_):
        capturing.append(graph)
        yield
        capturing.pop()

    def capturable(collective):
        def call(*arguments):
            if not capturing:
                return collective(*arguments)
            if has("capture"):
                raise RuntimeError("NCCL error: invalid usage")
            capturing[0].append(lambda: collective(*arguments).wait())
            return SimpleNamespace(wait=lambda: None)

        return call

    class Nccl:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, _options):
            options = c10d.ProcessGroupGloo._Options()
            options._devices = [c10d.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            self._gloo = c10d.ProcessGroupGloo(store, rank, size, options)
            self.send, self.recv = capturable(self._gloo.send), capturable(self._gloo.recv)
            self.broadcast = capturable(self._gloo.broadcast)
            self._allgather_base = self._gloo._allgather_base

        def eager_connect_single_device(self, device):
            if has("pinned"):
                raise RuntimeError(PINNED)

        def allreduce(self, tensors, options):
            while has("hang"):
                sum(range(10_000))  # as a card's wait does, it keeps the processor busy
                time.sleep(0.001)
            return None if has("wrong") else capturable(self._gloo.allreduce)(tensors, options)

    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
    c10d.is_nccl_available, c10d.ProcessGroupNCCL = lambda: True, Nccl


if "yoke.worker" in sys.orig_argv:
    fake_torch()
elif "torch.cuda.init" in sys.orig_argv[-1]:  # a probe of the cards, which needs no more of torch
    sys.modules["torch"] = SimpleNamespace(cuda=SimpleNamespace(init=cuda_init))
