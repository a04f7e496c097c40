"""All that differs between a GPU and Triton's interpreter: copies, events, graphs and memory."""

import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from yoke.backends.base import Event, Room
from yoke.errors import StartError
from yoke.resources import free_memory

# Triton 3.10 stops fusing multiplies with adds unless it is asked to.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

Output = TypeVar("Output")


class Card(ABC):
    """Work runs in the order in which it is queued, on one stream."""

    name: str
    device: torch.device
    processors: int
    shared_bytes: int  # that one program may use
    has_bfloat16: bool
    overlaps: bool  # `download` returns before the work ahead of it is done
    largest_rehearsal: int  # tokens

    @abstractmethod
    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """The array may be changed as soon as this returns."""

    @abstractmethod
    def download(self, tensor: Tensor) -> Tensor:
        """A copy on the host, to be read once a later `event` has happened."""

    @abstractmethod
    def event(self) -> Event:
        """It happens when the work that is queued so far is done."""

    @abstractmethod
    def capture(self, run: Callable[[], Output]) -> Callable[[], Output]:
        """A function that repeats the work of `run`. Any later replay may overwrite its output."""

    @abstractmethod
    def measure(self, run: Callable[[], None]) -> tuple[int, Room]:
        """The bytes that `run` needs, and the room that is left beside them."""

    @abstractmethod
    def enter_thread(self) -> None:
        """Let the calling thread query events."""


def open_card(index: int, *, pinned: bool) -> Card:
    return Interpreter() if triton.knobs.runtime.interpret else Gpu(index, pinned)


class Gpu(Card):
    has_bfloat16 = True
    largest_rehearsal = sys.maxsize

    def __init__(self, index: int, pinned: bool) -> None:
        self.device = torch.device("cuda", index)
        self.enter_thread()
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        properties: Any = torch.cuda.get_device_properties(index)
        self.name, self.processors = properties.name, properties.multi_processor_count
        self.shared_bytes = properties.shared_memory_per_block_optin
        if properties.major < 8:
            raise StartError(
                f"{self.name} is older than Ampere, which the kernels need.", "gpu-arch-unsupported"
            )
        if properties.major == 9 and str(torch.version.cuda).startswith("12."):
            # Triton 3.9 assembles for Hopper with CUDA 13's tool, whose code a driver for 12 refuses.
            os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)
        # For the vision encoder: cuDNN's attention builds a plan for each new shape, and images vary.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.overlaps = self._pinned = pinned
        self._pool = torch.cuda.graph_pool_handle()

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        staging = torch.from_numpy(array)
        if self._pinned:
            # torch's pool of pinned memory hands a buffer out again only when the copy from it is done,
            # so each step in flight has its own.
            staging = staging.pin_memory()
        if into is None:
            return staging.to(self.device, non_blocking=self._pinned)
        return into.copy_(staging, non_blocking=self._pinned)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=self._pinned)  # without blocking, the copy is pinned

    def event(self) -> Event:
        # A waiting thread must sleep: before a worker is ready, its processor time counts as progress.
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event

    def capture(self, run: Callable[[], Output]) -> Callable[[], Output]:
        run()  # cuBLAS and NCCL load and connect what a shape needs on first use, which no capture allows
        self.event().synchronize()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events meanwhile, which the default mode would refuse.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        output = run()
        graph.capture_end()

        def replay() -> Output:
            graph.replay()
            return output

        return replay

    def measure(self, run: Callable[[], None]) -> tuple[int, Room]:
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        run()
        self.event().synchronize()
        # torch keeps what `run` has freed, so the driver still counts it as taken.
        return torch.cuda.memory_reserved() - before, Room(*torch.cuda.mem_get_info())

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.device)  # or the thread would open a context on card 0


class Interpreter(Card):
    """With TRITON_INTERPRET=1, kernels run in NumPy on the host's memory. It is for tests."""

    name = "Triton's interpreter"
    device = torch.device("cpu")
    processors = 2
    shared_bytes = 0
    has_bfloat16 = False  # its products in bfloat16 are wrong
    overlaps = True
    largest_rehearsal = 1

    def __init__(self) -> None:
        from triton.runtime.interpreter import InterpreterOptions, interpreter_builder

        np.seterr(all="ignore")  # kernels count on infinities, and a GPU makes them in silence
        # The interpreter works out whether each sum overflows, and then ignores it: a quarter of its time.
        interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        return torch.from_numpy(array.copy()) if into is None else into.copy_(torch.from_numpy(array))

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def event(self) -> Event:
        return _Late()

    def capture(self, run: Callable[[], Output]) -> Callable[[], Output]:
        return run

    def measure(self, run: Callable[[], None]) -> tuple[int, Room]:
        run()
        return 0, Room(free_memory(), 0)

    def enter_thread(self) -> None:
        pass


class _Late:
    """Owns up to finished work only after a while, so that the next step overlaps it as on a GPU."""

    def __init__(self) -> None:
        self._due = time.monotonic() + 0.005

    def query(self) -> bool:
        return time.monotonic() > self._due

    def synchronize(self) -> None:
        pass
