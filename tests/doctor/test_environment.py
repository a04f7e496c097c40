import json
import os
import platform
import subprocess
from importlib.metadata import version

import pytest
from serving import YOKE

from yoke.doctor import environment
from yoke.doctor.variables import HIDDEN, shown_variables


def fake_smi(folder, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("NCCL_SOCKET_IFNAME", "^lo,docker0", "^lo,docker0"),
        ("CUDA_VISIBLE_DEVICES", "", ""),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", "expandable_segments:True"),
        ("VLLM_USE_V1", "1", "1"),
        ("YOKE_CLUSTER_TOKEN", "1", HIDDEN),
        ("VLLM_API_KEY", "hunter2", HIDDEN),
        ("NCCL_PLUGIN_password", "hunter2", HIDDEN),
        ("RAY_SOMETHING_NEW", "hunter2", HIDDEN),
        ("NCCL_PLUGIN_OPTION", "hf_" + "x" * 20, HIDDEN),
        ("NCCL_DEBUG", "\x1b[2J", HIDDEN),
        ("https_proxy", "http://ann:hunter2@proxy:3128", HIDDEN),
        (
            "HF_ENDPOINT",
            "https://ann:hun/t@r2@mirror.test:8443/hunter2?t=hunter2",
            "https://mirror.test:8443",
        ),
        ("HF_ENDPOINT", "https://mirror.test?login=ann@hunter2", "https://..."),
        ("RAY_ADDRESS", "ann:hunter2@head:6379", "head:6379"),
        ("RAY_ADDRESS", "head:6379?token=hunter2", HIDDEN),
        ("DATABASE_URL", "postgres://ann:hunter2@db", None),
    ],
)
def test_a_variable_is_shown_only_as_far_as_is_safe(name, value, shown):
    assert shown_variables({name: value}).get(name) == shown


def test_the_report_describes_the_host_and_holds_no_secret(tmp_path):
    script = r"""case $1 in topo) printf '\t\033[4mGPU0\033[0m\nGPU0\tX\n\nLegend: long';;
        *) echo 0, H100;; esac"""
    variables = {
        **os.environ,
        "PATH": fake_smi(tmp_path, script),
        "HF_TOKEN": "hunter2",
        "NCCL_DEBUG": "INFO",
    }
    text, as_json = (
        subprocess.run([*YOKE, "collect-env", *flags], env=variables, capture_output=True, text=True).stdout
        for flags in ([], ["--json"])
    )
    assert f"torch: {version('torch')}" in text and "NCCL_DEBUG: INFO" in text and "HF_TOKEN" in text
    assert "hunter2" not in text + as_json
    assert json.loads(as_json)["GPUs"] == {"Cards": "0, H100", "Topology": "        GPU0\nGPU0    X"}


@pytest.mark.parametrize(
    ("script", "told"),
    [("echo version mismatch >&2; exit 18", "version mismatch"), ("exec sleep 60", "did not answer")],
)
def test_a_broken_driver_is_reported(tmp_path, monkeypatch, script, told):
    monkeypatch.setenv("PATH", fake_smi(tmp_path, script))
    monkeypatch.setattr(environment, "_SMI_SECONDS", 0.5 if "sleep" in script else 60)
    assert told in environment.describe_environment()["GPUs"]["Cards"]


def test_wsl_is_told_by_its_kernel(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    assert environment.describe_environment()["System"]["WSL"] == "yes"
