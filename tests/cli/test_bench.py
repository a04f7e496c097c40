import json
import math
import random
import subprocess

import pytest
from serving import YOKE, serving

from yoke.bench.load import Run, Timing, arrival_times
from yoke.bench.report import summarize

SIZES = ["--input-len", "8", "--output-len", "4"]


def bench(*args):
    return subprocess.run([*YOKE, "bench", *map(str, args), *SIZES], capture_output=True, text=True)


def test_figures_follow_from_the_timings():
    timings = [
        Timing(start=0, arrivals=[1, 1.5, 3], end=3, input_tokens=10, output_tokens=5),
        Timing(start=1, arrivals=[4], end=5, input_tokens=10, output_tokens=1),
        Timing(start=0, error="refused"),
    ]
    figures = summarize(Run(timings, seconds=2))
    assert (figures["completed"], figures["errors"]) == (2, {"refused": 1})
    assert (figures["output_tokens_per_s"], figures["total_tokens_per_s"]) == (3, 13)
    assert figures["ttft_ms"] == pytest.approx(
        {"mean": 2000, "p50": 2000, "p90": 2800, "p99": 2980, "max": 3000}
    )
    assert [figures[key]["mean"] for key in ("itl_ms", "tpot_ms", "e2e_ms")] == [1000, 500, 3500]


def test_arrivals_have_the_rate_asked_for():
    assert arrival_times(2000, 50, random.Random(0))[-1] == pytest.approx(40, rel=0.1)
    assert arrival_times(3, math.inf, random.Random(0)) == [0, 0, 0]


@pytest.mark.parametrize(
    "args", [("latency", "--batch-size", 2, "--num-iters", 3), ("throughput", "--num-prompts", 6)]
)
def test_in_process(args, tmp_path):
    result = bench(*args, "--model", "gpt2", "--output-json", tmp_path / "out.json")
    assert result.returncode == 0 and "To first token" in result.stdout, result.stderr
    figures = json.loads((tmp_path / "out.json").read_text())
    assert (figures["completed"], figures["input_tokens"], figures["output_tokens"]) == (6, 48, 24)


def test_load_on_a_server():
    template = "{{ messages[0].content }}!"
    with serving("gpt2", "--chat-template", template, "--max-num-queued-reqs", 2, api_key="key") as server:
        target = ["serve", "--base-url", f"{server.url}/v1", "--num-prompts", 6, "--json"]
        for endpoint, length in (("/v1/completions", 8), ("/v1/chat/completions", 9)):
            result = bench(
                *target, "--api-key=key", "--endpoint", endpoint, "--max-concurrency=2", "--request-rate=99"
            )
            figures = json.loads(result.stdout)
            assert (figures["completed"], figures["input_tokens"], figures["output_tokens"]) == (
                6,
                6 * length,
                24,
            )
            assert 0 < figures["ttft_ms"]["p50"] < figures["e2e_ms"]["p50"]
            assert "api_key" not in figures["settings"]

        overloaded = bench(*target, "--api-key=key")
        assert (
            overloaded.returncode == 1
            and "503" in overloaded.stderr
            and json.loads(overloaded.stdout)["failed"]
        )
        assert "401" in bench(*target).stderr
