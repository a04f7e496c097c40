import json
import math
import random

import pytest

from yoke.bench.load import Run, Timing, arrival_times
from yoke.bench.report import summarize
from yoke.cli.main import main

SIZES = ["--input-len", "8", "--output-len", "4"]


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


@pytest.mark.parametrize("line", ["latency --batch-size 2 --num-iters 3", "throughput --num-prompts 6"])
def test_in_process(line, checkpoint, tmp_path, capsys):
    flags = ["--model", str(checkpoint("gpt2-48")), "--output-json", str(tmp_path / "out.json"), *SIZES]
    assert main(["bench", *line.split(), *flags]) == 0 and "To first token" in capsys.readouterr().out
    figures = json.loads((tmp_path / "out.json").read_text())
    assert (figures["completed"], figures["input_tokens"], figures["output_tokens"]) == (6, 48, 24)
