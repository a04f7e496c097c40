"""Faults of GPUs, injected into real workers. Yoke serves through each, or names it."""

import json
import re
from pathlib import Path

import psutil
import pytest
from checkpoints import llama, save
from serving import serving

from yoke.doctor.diagnosis import root_cause
from yoke.workarounds import WORKAROUNDS, next_rung

pytestmark = pytest.mark.triton


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("model"), llama(32, 2, 2, 16, 64, layers=2))

    def start(tp, *args, faults=(), cards=None, env=None, wait=True):
        fakes = {
            "PYTHONPATH": str(Path(__file__).parent / "fake_gpus"),
            "FAKE_GPUS": json.dumps({"cards": cards or tp, "faults": faults}),
            "TRITON_INTERPRET": "1",
        }
        sizes = ("--max-num-seqs", 1, "--max-model-len", 16, "--max-num-batched-tokens", 8)
        return serving(folder, "-tp", tp, *sizes, *args, env=fakes | (env or {}), wait=wait)

    return start


def rungs(server):
    """The causes and the rungs that the log reports, after a check that the server answers."""
    status, reply = server.call("/v1/completions", {"prompt": [1, 2], "max_tokens": 2, "ignore_eos": True})
    assert status == 200 and reply["usage"]["completion_tokens"] == 2 and "Traceback" not in server.log
    assert not any("libtorch" in each.path for each in psutil.Process(server.process.pid).memory_maps())
    names = {workaround.change: name for name, workaround in WORKAROUNDS.items()}
    return [
        (cause, names[change])
        for cause, change in re.findall(r"Worked around (\S+): (.*?)\. The", server.log)
    ]


def test_the_ladder_goes_as_far_as_it_must(start):
    with start(2, "--worker-timeout", 3, faults=["pinned", "hang"]) as server:
        assert rungs(server) == [("pinned-memory-limit", "small-buffers"), ("p2p-broken", "no-p2p")]
        assert "graphs)" in server.log


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("Cuda failure 217 'peer access is not supported between these two devices'", "no-cumem-host no-shm"),
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory", "no-nvls"),
        ("Call to ibv_reg_mr failed with error Cannot allocate memory", "no-ib"),
        ("Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)", "small-buffers no-shm"),
    ],
)
def test_each_error_of_nccl_has_its_rungs(error, expected):
    cause, taken = (
        root_cause(f"ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n{error}"),
        [],
    )
    while rung := next_rung(cause, taken, nccl=True):
        taken.append(rung)
    assert taken == [*expected.split(), "staged"]


@pytest.mark.parametrize(("faults", "taken"), [([], []), (["capture"], [("nccl-no-graph-capture", "eager")])])
def test_a_pipelines_capture_is_proved_too(start, faults, taken):
    with start(1, "-pp", 2, cards=2, faults=faults) as server:
        assert rungs(server) == taken


def test_wrong_sums_are_caught_and_the_users_variables_are_kept(start):
    own = dict.fromkeys(["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"], "0")
    with start(2, faults=["wrong"], env=own) as server:
        assert rungs(server) == [("collectives-failed", "staged")] and "wrong values" in server.log


def test_the_card_that_spoils_a_set_is_named_and_served_on(start):
    with start(3, faults=["spoiler"]) as server:
        assert rungs(server) == [("wsl-multi-gpu-init", "own-card")]
        assert "on the set without Fake (GPU-1)" in server.log


@pytest.mark.parametrize(
    ("tp", "setup", "cause", "message"),
    [
        (2, {"faults": ["dead-card"]}, "wsl-multi-gpu-init", "cannot start on the card GPU-1"),
        (1, {"faults": ["cpu-build"]}, "torch-without-cuda", "pip install"),
        (1, {"faults": ["old-driver"]}, "driver-too-old", "only up to 11.2"),
        (1, {"faults": ["mismatch"]}, "driver-library-mismatch", "has a GPU"),
        (3, {"cards": 2}, "too-few-gpus", "only 2 GPUs"),
        (2, {"env": {"CUDA_VISIBLE_DEVICES": "1,GPU-1"}}, "duplicate-gpu", "GPU-1"),
        (1, {"env": {"PATH": "", "CC": ""}}, "triton-unusable", "a C compiler"),
    ],
)
def test_a_gpu_that_cannot_work_is_named_and_the_cpu_is_not_used(start, tp, setup, cause, message):
    with start(tp, "--distributed-executor-backend", "mp", wait=False, **setup) as server:
        assert server.process.wait(120) == 1
        assert f"Cause: {cause}\nRemedy: " in server.log and message in server.log
        assert "Traceback" not in server.log
