"""Every variant of every kernel compiles for each generation of card, and fits its shared memory."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton

HERE = Path(__file__).parent
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # most for one program
KERNELS = {"_activate", "_add_and_norm", "_embed", "_attend", "_merge", "_store"}
KERNELS |= {"_adjust", "_draw", "_score", "_tally"}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    def build(architecture, folder):
        arguments = map(str, (architecture, SHARED_BYTES[architecture], folder))
        path = os.pathsep.join([str(HERE.parents[1]), *sys.path])
        env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
        return json.loads(
            subprocess.check_output([sys.executable, HERE / "compile_kernels.py", *arguments], env=env)
        )

    with ThreadPoolExecutor() as pool:
        return {each: pool.submit(build, each, tmp_path_factory.mktemp("model")) for each in SHARED_BYTES}


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_kernels_compile_and_fit(reports, architecture):
    variants = reports[architecture].result()["variants"]
    assert {name for name, _ in variants} == KERNELS
    assert [name for name, _ in variants].count("_attend") == 12  # 2 dtypes, 3 sizes of head, 2 tilings
    assert max(shared for _, shared in variants) <= SHARED_BYTES[architecture]


def test_nothing_compiles_once_a_worker_is_ready(reports):
    assert reports[90].result()["late"] == []
