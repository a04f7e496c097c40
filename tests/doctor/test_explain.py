import io
import json
import os
import random
import re
import subprocess
import sys
import textwrap
import tracemalloc
from dataclasses import fields
from pathlib import Path

import pytest

from yoke.causes import CAUSES, TOPICS
from yoke.config import EngineConfig, flag
from yoke.doctor.diagnosis import diagnose
from yoke.doctor.logtext import WINDOW
from yoke.doctor.phrases import Haystack, spell_out
from yoke.server.settings import ServerConfig

PAGE = Path(__file__).parents[2] / "docs" / "troubleshooting.md"
MARKER = "<!-- The rest is written from src/yoke/causes by `python tests/doctor/test_explain.py`. -->\n"

TRACE = "Traceback (most recent call last):\n"
SERVED = "INFO: Application startup complete.\n"
NO_SEGMENT = "Last error:\nError while creating shared memory segment /dev/shm/nccl-aB3 (size 4096)\n"
NO_CONNECTION = "NCCL WARN socketStartConnect: Connect to 10.1.0.7<40111> failed : No route to host\n"
P2P = "NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM\nNCCL INFO comm 0x1 rank 0 - Init COMPLETE\n"
TIMEOUT = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=%d, OpType=ALLREDUCE)\n"
FULL = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
KILLED = "Worker VllmWorkerProcess pid 7 died, exit code: -9\n"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered\n"
NO_STORE = "DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 clients joined.\n"
STEPPED_DOWN = "10:00:01 WARNING Worked around shm-too-small: /dev/shm/x: No space left on device.\n"

FAILURES = {
    "no-gpu-visible": "RuntimeError: No CUDA GPUs are available",
    "torch-without-cuda": "AssertionError: Torch not compiled with CUDA enabled",
    "driver-too-old": "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
    "driver-library-mismatch": "Failed to infer device type\nNVML: Driver/library version mismatch",
    "fabric-manager-down": "cudaGetDeviceCount(). Error 802: system not yet initialized",
    "wsl-multi-gpu-init": "Unexpected error from cudaGetDeviceCount(). Error 2: out of memory",
    "gpu-arch-unsupported": "CUDA error: no kernel image is available for execution on the device",
    "gpu-hardware-fault": ILLEGAL + "NVRM: Xid (PCI:0000:3b:00): 79, pid=7",
    "too-few-gpus": "RuntimeError: CUDA error: invalid device ordinal",
    "duplicate-gpu": "Duplicate GPU detected : rank 2 and rank 0 both on CUDA device 1000",
    "library-mismatch": "ImportError: libtorch_cuda.so: undefined symbol: ncclCommSplit",
    "triton-unusable": "main.c:5:10: fatal error: Python.h: No such file or directory",
    "fork-after-cuda-init": NO_STORE + "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
    "kernel-illegal-access": SERVED + TIMEOUT % 90 + ILLEGAL,
    "pinned-memory-limit": "ncclUnhandledCudaError: Call to CUDA function failed.\n" + NO_SEGMENT,
    "shm-too-small": "ncclSystemError: System call failed.\n" + NO_SEGMENT + "Killed",
    "p2p-broken": P2P + TIMEOUT % 1,
    "nccl-cumem-host": "transport/shm.cc:601 NCCL WARN Cuda failure 217 'peer access is not supported'",
    "nvls-bind-failed": "transport/nvls.cc:158 NCCL WARN Cuda failure 1 'invalid argument'",
    "nccl-no-graph-capture": "NCCL WARN NCCL cannot be captured in a graph",
    "custom-allreduce-failed": "Failed: Cuda error /src/custom_all_reduce.cuh:77 'invalid argument'",
    "empty-step-broadcast": "in _get_worker_input_from_broadcast\n"
    "TypeError: XFormersMetadata.__init__() missing 12 required positional arguments",
    "collectives-failed": "yoke: error: Rank 1 got a wrong sum.\nCause: collectives-failed\nRemedy: ...",
    "collective-timeout": P2P + TIMEOUT % 40 + KILLED,
    "rendezvous-unreachable": "The client socket has timed out after 60s while trying to connect to (h, 1).",
    "port-in-use": SERVED + "[Errno 98] error while attempting to bind on address: address already in use",
    "interface-not-found": "ifa != nullptr. Unable to find address for: eth7",
    "wrong-interface": "NCCL INFO Bootstrap : Using docker0:172.17.0.1<0>\n" + NO_CONNECTION,
    "gloo-loopback": "Gloo connectFullMesh failed with Connection refused, remote=[127.0.1.1]:4000",
    "peer-port-blocked": "NCCL INFO Bootstrap : Using eth0:10.1.0.6<0>\n" + NO_CONNECTION,
    "ib-memlock": "NCCL WARN Call to ibv_create_cq failed with error Cannot allocate memory",
    "ib-fabric-error": "NET/IB : Got completion from peer 10.1.0.7<5> with status=12 opcode=0",
    "node-version-skew": "The head refused this node: torch's version is 2.11 on the node, but 2.12 on it",
    "node-refused": "The head refused this node: its YOKE_CLUSTER_TOKEN is not the head's.",
    "ray-unavailable": "yoke: error: Ray is not installed: pip install ray.",
    "ray-placement-stuck": "Waiting for creating a placement group of specs for 70 seconds.",
    "bad-setting": "yoke: error: --block-size must be a multiple of 16, not 20.",
    "model-not-found": "yoke: error: The model folder ./absent does not exist.",
    "model-files-bad": "SafetensorError: Error while deserializing header: HeaderTooLarge",
    "model-unsupported": "yoke: error: config.json: model_type 'rwkv' is not supported. Yoke runs llama.",
    "tp-not-divisible": "Total number of attention heads (28) must be divisible by tensor parallel size (8).",
    "gpu-memory-busy": "Free memory on device (2.1/24.0 GiB) on startup is less than desired",
    "weights-oom": TRACE + "in load_model\n" + FULL,
    "kv-cache-too-small": "Model loading took 14 GiB\n" + TRACE + "in _allocate_kv_cache\n" + FULL,
    "host-oom-kill": KILLED + NO_STORE,
    "too-few-files": "OSError: [Errno 24] Too many open files",
    "worker-crashed": "WARNING Worker 1 (pid 7) was ended by signal 11 (Segmentation fault).",
    "worker-hung": "WARNING No worker has made progress for 15 s. Restarting the workers.",
}

BLAMELESS = [
    "",
    "NCCL INFO NET/Plugin : libnccl-net.so: cannot open shared object file\nFailed to open libibverbs.so",
    "The client socket cannot be initialized to connect to [localhost]:1 (errno: 97)",
    "Worker pid 7 died, exit code: -15\nKilling local vLLM worker processes\nleaked shared_memory objects",
    "Port 8001 is already in use, trying port 8002",
    "ImportError('libcuda.so.1: cannot open shared object file')\n" + SERVED,
    "Waiting for creating a placement group of specs for 10 seconds.\n" + SERVED,
    "The server socket has failed to bind (errno: 98 - Address already in use).\n" + P2P + "loss 1.25",
    "NCCL INFO socketPollConnect: connect returned Connection refused, retrying\n" + P2P + "done",
    "Waiting for the head at h:1: refused.\nJoined the head at h:1 from 10.1.0.7.",
    P2P + "No available shared memory broadcast block found in 60 seconds.\n" + SERVED,
    NO_SEGMENT + STEPPED_DOWN + "10:00:09 INFO Serving m at http://127.0.0.1:8000",
    # Failures, but with nothing to tell their cause by.
    TRACE + "Connection closed by peer\nNCCL error: unhandled system error\nChildFailedError",
    "Scheduler hit an exception: " + TRACE + "KeyError: 'rope'\nKilled",
]


def each_line(change):
    return lambda log: "".join(map(change, log.split("\n"))).encode()


FORMS = {
    "plain": str.encode,
    "one line": lambda log: log.replace("\n", " ").encode(),
    "escaped": lambda log: json.dumps({"log": log.replace("error", "\x1b[31merror\x1b[0m")}).encode(),
    "powershell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "notepad": lambda log: log.replace(" ", "\xa0").replace("'", "\u2019").encode("utf-8-sig"),
    "coloured": lambda log: re.sub(r"\w+", "\x1b[1;31m\\g<0>\x1b[0m\x1b[K", log).encode(),
    "prefixed": each_line(lambda line: f"web-1  | (Worker pid=7) {line}\r\n"),
}


def cause_of(content):
    diagnosis = diagnose(io.BytesIO(content.encode() if isinstance(content, str) else content))
    return diagnosis and diagnosis.cause.id


def explain(*arguments, log=b""):
    return subprocess.run(
        [sys.executable, "-m", "yoke", "explain", *arguments], input=log, capture_output=True
    )


@pytest.mark.parametrize("form", FORMS)
def test_every_cause_is_named_however_its_log_was_saved(form):
    assert {name: cause_of(FORMS[form](FAILURES[name])) for name in CAUSES} == {name: name for name in CAUSES}


@pytest.mark.parametrize("form", FORMS)
def test_nothing_is_blamed_without_a_sign(form):
    assert [log for log in BLAMELESS if cause_of(FORMS[form](log))] == []


@pytest.mark.parametrize("width", [7, 40])
def test_a_terminal_may_wrap_a_line_anywhere(width):
    cut = each_line(lambda line: "".join(line[at : at + width] + "\n" for at in range(0, len(line), width)))
    for name, log in FAILURES.items():
        assert cause_of(cut(log)) == cause_of(textwrap.fill(log, width)) == name


def test_every_wording_in_the_table_can_be_found():
    signs = [sign for cause in CAUSES.values() for sign in cause.signs]
    for phrase in {p for sign in signs for p in sign.all_phrases}:
        assert not phrase.startswith(("...", "#")), "a search must start with a literal to be quick"
        for wording in spell_out(phrase):
            text = "~ " + wording.replace("...", "any text").replace("#", "12")
            assert Haystack(text).find(phrase) == 2, wording


def test_remedies_name_only_flags_that_exist():
    ours = {flag(entry.name) for entry in fields(EngineConfig) + fields(ServerConfig)} | {"--help"}
    docker = {"--gpus", "--shm-size", "--ipc", "--ulimit", "--cap-add"}
    engines = {"--disable-custom-all-reduce", "--swap-space", "--rdzv-backend"}
    named = {name for cause in CAUSES.values() for name in re.findall(r"--[a-z-]+", cause.remedy)}
    assert named - ours == docker | engines


@pytest.mark.parametrize("form", ["plain", "one line"])
def test_yoke_s_own_verdict_is_taken(form):
    for name in CAUSES:
        log = f"{STEPPED_DOWN}yoke: error: It failed.\nCause: {name}\nRemedy: {CAUSES[name].remedy}\n"
        assert cause_of(FORMS[form](log)) == name
    assert cause_of(NO_SEGMENT + "Cause: pinned-memory-limit") == "pinned-memory-limit"


@pytest.mark.parametrize(
    ("name", "log"),
    [
        ("wsl-multi-gpu-init", "cudaGetDeviceCount returned 2\n-> out of memory"),
        ("too-few-gpus", "AssertionError: set tensor_parallel_size to less than max local gpu count"),
        ("gpu-memory-busy", "CUDA error: all CUDA-capable devices are busy or unavailable"),
        ("gpu-hardware-fault", "devices are busy or unavailable\nNVRM: [NV_ERR_RESET_REQUIRED]"),
        ("nccl-cumem-host", "Segmentation fault\n#2 in ncclCuMemHostEnable ()"),
        ("pinned-memory-limit", "include/shm.h:40 NCCL WARN Cuda failure 'invalid argument'"),
        ("nvls-bind-failed", "nvls.cc:9 NCCL WARN Cuda failure 1\n" + P2P + "ncclUnhandledCudaError"),
        (None, "nvls.cc:9 NCCL WARN Cuda failure 1\n" + P2P + SERVED),
        ("wrong-interface", "Using eth0:172.17.0.5<0>\nNo interface found in the same subnet as remote"),
        ("ib-fabric-error", "Failed to modify QP to RTR: No such device"),
        ("ib-memlock", "fi_mr_reg failed: Cannot allocate memory"),
    ],
)
def test_other_wordings_of_a_cause_are_known(name, log):
    assert cause_of(log) == name


def test_an_error_says_more_than_the_crash_that_follows_it():
    assert cause_of(ILLEGAL + "yoke: error: Worker 0 died.\nCause: worker-crashed") == "kernel-illegal-access"


def test_a_failure_after_a_workaround_is_named():
    assert cause_of(NO_SEGMENT + STEPPED_DOWN + ILLEGAL) == "kernel-illegal-access"


def test_a_hang_is_told_by_where_the_log_stops():
    assert cause_of(P2P) == "p2p-broken"
    assert cause_of("Channel 00 : 1[0] -> 0[0] [send] via NET/Socket/0\n" + P2P) is None


def test_the_lines_that_show_it_are_quoted_with_their_numbers():
    filler = "INFO All is well so far, and there is no more to say.\n" * 50_000
    stream = io.BytesIO(f"Using lo:127.0.0.1<0>\n{filler}{NO_CONNECTION}{filler}".encode())
    assert diagnose(stream).lines == [(1, "Using lo:127.0.0.1<0>"), (50_002, NO_CONNECTION.strip())]
    assert not stream.closed


def test_a_sign_is_found_across_the_edge_of_a_window():
    for before in range(WINDOW + 4000, WINDOW + 4100, 25):
        assert cause_of("-" * before + ILLEGAL) == "kernel-illegal-access"


def test_memory_does_not_grow_with_the_log():
    def peak(megabytes):
        stream = io.BytesIO(b"a line that never ends " * (megabytes * 50_000) + ILLEGAL.encode())
        tracemalloc.start()
        assert diagnose(stream).cause.id == "kernel-illegal-access"
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(8) < 1.2 * peak(3)


def test_any_bytes_give_a_cause_or_none_in_bounded_memory():
    """Scraps of the table's wordings come nearest to matching. YOKE_FUZZ multiplies the cases."""
    rng = random.Random(0)
    signs = [sign for cause in CAUSES.values() for sign in cause.signs]
    scraps = sorted({wording for sign in signs for p in sign.all_phrases for wording in spell_out(p)})
    scraps += ["Worked around x:", "\x1b[", "\\x1b[1;", "\r", "\n", "\\n", " ", "9", "\U0001f600", "\0"] * 30
    for _ in range(40 * int(os.environ.get("YOKE_FUZZ", "1"))):
        pieces = [scrap[: rng.randrange(99)] * rng.choice([1, 1, 300]) for scrap in rng.choices(scraps, k=9)]
        log = bytearray("".join(pieces).encode(rng.choice(["utf-8", "utf-8", "utf-16", "utf-32"])))
        at = rng.randrange(len(log) + 1)
        log[at : at + 1] = rng.randbytes(rng.randrange(4))
        tracemalloc.start()
        diagnosis = diagnose(io.BytesIO(log))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 16 << 20
        for number, text in diagnosis.lines if diagnosis else ():
            assert 1 <= number <= log.count(b"\n") + 2 and text.isprintable() and len(text) < 420


def test_quoted_text_is_short_and_cannot_drive_a_terminal():
    log = "x" * 5000 + "\x1b]0;title\x07\x9b2J\u202e " + ILLEGAL.strip() + "\x1bc\x08" + "y" * 5000
    result = explain(log=log.encode())
    report = result.stdout.decode()
    assert report.startswith("Cause: kernel-illegal-access\n") and "Remedy: " in report
    assert "illegal memory access" in report and len(report) < 1200
    assert report.replace("\n", "").isprintable()


def test_json_names_the_cause_or_null(tmp_path):
    (tmp_path / "log").write_text(TRACE + ILLEGAL)
    answer = json.loads(explain(tmp_path / "log", "--json").stdout)
    assert answer["cause"] == "kernel-illegal-access" and answer["remedy"] == CAUSES[answer["cause"]].remedy
    assert answer["lines"] == [{"number": 2, "text": ILLEGAL.strip()}]
    result = explain("--json", log=bytes(range(256)))
    assert result.returncode == 0 and json.loads(result.stdout)["cause"] is None


def test_a_missing_log_is_named(tmp_path):
    result = explain(tmp_path / "absent")
    assert result.returncode == 1 and b"absent: No such file" in result.stderr


def test_explain_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "yoke", "explain"]
    result = subprocess.run(command, input=ILLEGAL, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "yoke.causes" in imported and not imported & {"asyncio", "msgspec", "numpy", "psutil", "torch"}


def example_of(sign):
    return " with ".join(f"`{spell_out(phrase)[0]}`" for phrase in (sign.phrases[0], *sign.given[:1]))


def page_from_table():
    parts = [PAGE.read_text().partition(MARKER)[0] + MARKER.rstrip()]
    for topic, causes in TOPICS.items():
        parts.append(f"## {topic}")
        for cause in causes:
            parts += [f"### `{cause.id}`", cause.explanation]
            if shown := list(dict.fromkeys(map(example_of, cause.signs)))[:3]:
                parts.append("**Signs:** " + "; ".join(shown))
            parts.append(f"**Remedy{' (untested)' * cause.untested}:** {cause.remedy}")
    return "\n\n".join(parts) + "\n"


def test_the_docs_are_in_step_with_the_table():
    assert PAGE.read_text() == page_from_table(), MARKER


if __name__ == "__main__":
    PAGE.write_text(page_from_table())
