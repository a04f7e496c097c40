"""What the tape and the batch refuse, since kernels check nothing themselves."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from yoke.backends.batch import Batch
from yoke.backends.cpu.arena import Arena
from yoke.backends.cpu.tape import Tape
from yoke.protocol import Admission, Chunk
from yoke.sampling import Sampler
from yoke.worker.rows import RowTable


def test_a_torch_operation_cannot_slip_into_a_capture():
    x = Tape(Arena()).buffer(4, 16, np.float32, np.array([4]))
    for operation in (torch.tanh, lambda x: x + x, lambda x: torch.ones(16) * x):
        with pytest.raises(TypeError):
            operation(x)


@pytest.mark.parametrize(
    "chunk",
    [
        Chunk(0, 0, 3, [], [4], True, False),
        Chunk(0, 0, 3, [], [], True, False),
        Chunk(0, 0, 4, [], [0], True, False),
        Chunk(0, -1, 3, [], [0], True, False),
        Chunk(0, 3, 4, [100], [0], True, False),
    ],
    ids=["no such block", "no block", "unknown token", "negative position", "no such token"],
)
def test_no_index_reaches_a_kernel_unchecked(chunk):
    table = RowTable(Batch(8, 2, 2, 16), vocab_size=100, blocks=4, max_model_len=32)
    table.admit(Admission(0, [1, 2, 3], 3, Sampler()))
    with pytest.raises(IndexError):
        table.fill_batch([chunk])


def test_kernels_are_not_cached_where_their_key_would_be_lost():
    script = "from yoke.backends.cpu.fixed_point import round_rows; print(round_rows.code._cache.cache_path)"
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=env | {"XDG_CACHE_HOME": "/dev/null"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "None" and "each start compiles" in result.stderr
