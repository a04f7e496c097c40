"""Every kernel compiles for each generation of card, and fits its shared memory and its registers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton

HERE = Path(__file__).parent
KERNELS = {"_activate", "_add_and_norm", "_embed", "_attend", "_merge", "_store"}
KERNELS |= {"_adjust", "_draw", "_score", "_tally"}
KERNELS |= {"_expand", "_product", "_reorder", "_sum_splits"}
KERNELS |= {"_combine", "_grouped_product", "_list_members", "_route"}


# An architecture, the most shared memory for one program, and a type.
CARDS = [(89, 99 << 10, "float16"), (90, 227 << 10, "bfloat16")]
if os.environ.get("YOKE_ALL_CARDS"):
    CARDS += [(80, 163 << 10, "bfloat16"), (100, 227 << 10, "bfloat16"), (120, 99 << 10, "bfloat16")]


@pytest.mark.parametrize(("architecture", "shared_bytes", "numbers"), CARDS)
def test_kernels_compile_at_the_start_and_fit(tmp_path, architecture, shared_bytes, numbers):
    command = [sys.executable, HERE / "compile_kernels.py", architecture, shared_bytes, numbers, tmp_path]
    path = os.pathsep.join([str(HERE.parents[1]), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    report = json.loads(subprocess.check_output(list(map(str, command)), env=env))
    variants = report["variants"]
    assert {variant["name"] for variant in variants} == KERNELS
    assert sum(variant["name"] == "_attend" for variant in variants) == 6  # 3 sizes of head, 2 tilings
    assert [variant for variant in variants if variant["shared"] > shared_bytes or variant["spilled"]] == []
    assert report["late"] == []
