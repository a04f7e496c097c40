"""The back end as users reach it: a checkpoint through `LLM`, the built-in shapes, and the benchmarks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import random_prompts
from cuda_values import MOE
from oracle import mean_errors
from rigs import GPT2, Rig, dummy_config
from serving import YOKE

from yoke import LLM, StartError
from yoke.cluster.footprint import weight_bytes
from yoke.cluster.plan import Device, make_plan
from yoke.config import EngineConfig
from yoke.hub import locate
from yoke.model_config import read_model_config

pytestmark = pytest.mark.triton

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


def output(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


def test_logprobs_agree_with_transformers(checkpoint):
    with LLM(checkpoint("qwen2-16"), device="cuda", max_num_batched_tokens=11) as llm:
        assert max(mean_errors(llm, checkpoint("qwen2-16"), random_prompts(14))) < 0.003


def test_bfloat16_is_refused_where_it_is_missing(card, tmp_path):
    with pytest.raises(StartError, match="--dtype float16"):
        Rig(dummy_config(tmp_path, GPT2, dtype="bfloat16"), tmp_path, card)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("Llama-3.2-1B", 1.24), ("Qwen2-7B", 7.62), ("Llama-3.1-8B", 8.03), ("Qwen2.5-32B", 32.76)],
)
def test_shapes_have_their_models_sizes(name, billions):
    config = EngineConfig(model=name, load_format="dummy")
    model = read_model_config(locate(config), config)
    plan = make_plan(model, [Device(0, 1)], 1)
    assert weight_bytes(config, model, plan, 0) / 2e9 == pytest.approx(billions, abs=0.01)
    with pytest.raises(StartError, match="--load-format dummy"):
        locate(EngineConfig(model=name))


def test_bench_needs_only_a_config(tmp_path):
    dummy_config(tmp_path, GPT2)
    sizes = ["--input-len", 2, "--output-len", 2, "--num-prompts", 2]
    engine = ["--model", tmp_path, "--load-format", "dummy", "--device", "cuda"]
    assert json.loads(output(*YOKE, "bench", "throughput", "--json", *sizes, *engine))["output_tokens"] == 4


def test_the_gpu_benchmark_runs_without_the_servers_dependencies(tmp_path, monkeypatch):
    dummy_config(tmp_path, MOE)
    absent = ["aiohttp", "huggingface_hub", "jinja2", "numba", "rich", "starlette", "tokenizers"]
    for name in [*absent, "transformers", "uvicorn", "uvloop"]:
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(BENCHMARKS.parent / "src"), prepend=":")
    sizes = ["--prefill", 2, "--requests", 1, "--length", 2, "--matrix", 64, "--formats", "awq"]
    table = output(sys.executable, BENCHMARKS / "gpu.py", "--model", tmp_path, *sizes)
    starts = ["Card", "Copy", "Matmul", "Model", "One", "Prefill", "Offline", "Ready"]
    assert [line.split()[0] for line in table.splitlines() if line] == starts


def test_the_host_benchmark_runs():
    assert "Worker" in output(sys.executable, BENCHMARKS / "host_step.py", "--requests", 4, "--steps", 5)
