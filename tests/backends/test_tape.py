"""What the tape refuses, since kernels check nothing themselves."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from yoke.backends.cpu.arena import Arena
from yoke.backends.cpu.tape import Tape


def test_a_torch_operation_cannot_slip_into_a_capture():
    x = Tape(Arena()).buffer(4, 16, np.float32, np.array([4]))
    for operation in (torch.tanh, lambda x: x + x, lambda x: torch.ones(16) * x):
        with pytest.raises(TypeError):
            operation(x)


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
