"""The cpu product in each weight format, against the weight's plain values."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from yoke.backends.cpu.arena import Arena
from yoke.backends.cpu.matrix import PackedMatrix
from yoke.backends.cpu.product import SCRATCH_FLOATS, STORE
from yoke.backends.cpu.simd import ACTIVATION
from yoke.backends.cpu.tape import Tape
from yoke.backends.cpu.team import Team
from yoke.backends.weights import Quantized, dense

TEAM = Team(2, SCRATCH_FLOATS, Arena())


def multiply(matrix, rows):
    tape, count = Tape(Arena()), np.array([len(rows)])
    x, y = (
        tape.buffer(len(rows), matrix.inputs, ACTIVATION, count),
        tape.buffer(len(rows), matrix.outputs, np.float32, count),
    )
    x.array[:, : matrix.inputs] = rows.float() if ACTIVATION is np.float32 else rows.view(torch.uint16)
    matrix.multiply(tape, x, y, STORE)
    TEAM.replay(tape)
    return torch.tensor(y.array[:, : matrix.outputs])


def random_weight(kind, outputs, columns, group, zeros, shuffled):
    groups = -(-columns // group)
    if kind == "fp8":
        codes = (torch.randn(outputs, columns) * 10 ** (2 * torch.rand(outputs, 1))).to(torch.float8_e4m3fn)
    else:
        low, high, dtype = (-128, 128, torch.int8) if kind == "int8" else (0, 16, torch.uint8)
        codes = torch.randint(low, high, (outputs, columns), dtype=dtype)
    points = torch.randint(low, high + 1, (outputs, groups)).float() if zeros else None
    order = (torch.randperm(columns) - 9).clamp(min=-1) if shuffled else None
    return Quantized(kind, codes, torch.randn(outputs, groups), group, points, order)


@pytest.mark.parametrize("inputs", [1, 1024, 5000])
def test_products_of_aligned_rows_do_not_overflow(inputs):
    """Equal signs and lone outliers are the worst cases of the fixed-point sums."""
    rows = torch.ones(5, inputs)
    rows[1], rows[2], rows[3, 1:], rows[4] = -1e9, 1e-9, 1e-3, 0
    rows = rows.bfloat16()
    largest = Quantized(
        "fp8", torch.full((1, inputs), 448.0).to(torch.float8_e4m3fn), torch.ones(1, 1), inputs
    )
    for weight in (rows, largest):
        expected = (rows.double() @ dense(weight).double().T).numpy()
        assert multiply(PackedMatrix(weight, None, 1, Arena(), TEAM), rows).numpy() == pytest.approx(
            expected, rel=0.02, abs=0
        )


@pytest.mark.parametrize(("kind", "zeros"), [("int8", False), ("int8", True), ("int4", True), ("fp8", False)])
@pytest.mark.parametrize(
    ("columns", "group", "shuffled"),
    [(848, 128, False), (2309, 2309, False), (1200, 48, True), (4096, 2048, False)],
)
def test_a_quantized_product_is_right_and_the_same_for_any_number_of_rows(
    kind, zeros, columns, group, shuffled
):
    torch.manual_seed(0)
    weight, bias = random_weight(kind, 75, columns, group, zeros, shuffled), torch.randn(75)
    matrix, rows = PackedMatrix(weight, bias, 1, Arena(), TEAM), torch.randn(200, weight.shape[1]).bfloat16()
    together, expected = multiply(matrix, rows), rows.float() @ dense(weight).T + bias
    assert ((together - expected).norm(dim=0) / expected.norm(dim=0)).max() < 1e-3
    for count in range(1, 8):
        assert torch.equal(multiply(matrix, rows[:count]), together[:count])


@pytest.mark.skipif("YOKE_CPU_ISA" in os.environ, reason="it is run by this test")
def test_the_products_in_another_form():
    """Wide panels and bfloat16 rows, with no vector instruction of x86's own."""
    form = {"YOKE_CPU_ISA": "avx512bf16", "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], env=os.environ | form, check=True)
