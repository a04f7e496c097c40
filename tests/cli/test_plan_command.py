import json
import re
import subprocess

import pytest
from serving import YOKE, serving

QWEN2_7B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}


@pytest.fixture
def weightless(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN2_7B))
    return tmp_path


def plan(*args):
    return subprocess.run([*YOKE, "plan", *map(str, args)], capture_output=True, text=True)


def test_unequal_cards_are_planned_with_no_weights_at_hand(weightless):
    result = plan(weightless, "--devices", "24G,24gb, 12GiB", "-tp", 3)
    rows = [line.split() for line in result.stdout.splitlines() if re.match(r"\s+\d", line)]
    assert [row[4:7] for row in rows] == [
        ["0-27", "0-10", "0-1"],
        ["0-27", "11-21", "1-3"],
        ["0-27", "22-27", "3"],
    ]
    assert result.returncode == 0 and "Recommended: -tp" in result.stdout


def test_a_mixture_of_experts_is_planned_in_4_bits():
    result = plan("Qwen3-30B-A3B", "--devices", "12G,12G,12G", "-q", "awq", "-tp", 3)
    rows = [line.split() for line in result.stdout.splitlines() if re.match(r"\s+\d", line)]
    assert [row[7] for row in rows] == ["0-42", "43-84", "85-127"]
    assert result.returncode == 0 and "quantized by awq" in result.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("--devices", "4G,4G"), "would not start"),
        (("--devices", "24G,lots"), "'lots' is not a size"),
        (("--devices", "24G,24G", "-tp", 3), "--devices lists 2"),
    ],
)
def test_what_cannot_work_is_said(weightless, args, message):
    result = plan(weightless, *args)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


def test_the_forecast_is_what_the_server_gets(checkpoint):
    flags = (checkpoint("llama-80"), "-pp", 2, "--kv-cache-memory-bytes", 5_000_000)
    foreseen = re.search(r"Shown:.*capacity of ([\d,]+) tokens", plan(*flags).stdout)[1].replace(",", "")
    with serving(*flags) as server:
        assert f"holds {foreseen} tokens" in server.log
