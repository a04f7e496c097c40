"""Command lines from vLLM's bug reports, with one word changed, start a server that answers."""

import json
import sys

import namespaces
from folders import variant
from serving import serving

OPENAI = [sys.executable, "-m", "yoke.entrypoints.openai.api_server"]
DEMO = [sys.executable, "-m", "yoke.entrypoints.api_server"]
GREEDY = {"prompt": "w1 w2", "max_tokens": 4, "temperature": 0, "ignore_eos": True}


@namespaces.needed
def test_every_address_on_four_devices(checkpoint):
    line = f"--model {checkpoint('llama-80')} --host 0.0.0.0 --port 8000 --tensor-parallel-size 4"
    with (
        namespaces.two_hosts() as (head, other),
        namespaces.inside(head),
        serving(*line.split(), command=OPENAI, port=8000) as server,
        namespaces.inside(other),
    ):
        server.host = namespaces.HEAD
        status, reply = server.call("/v1/completions", GREEDY)
    assert status == 200 and reply["usage"]["completion_tokens"] == 4


def test_generate_on_six_devices_runs_no_remote_code(checkpoint, tmp_path):
    source = checkpoint("gpt2-48")
    remote = {"auto_map": dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "remote.Class")}
    changes = {
        "config.json": remote,
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["remote.Class", "remote.Class"]}},
        "remote.py": f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')".encode(),
    }
    folder = variant(tmp_path / "model", str(source), changes)
    line = f"--model {folder} --trust-remote-code --tensor-parallel-size 6 --host localhost"
    with serving(*line.split(), command=DEMO) as server:
        status, reply = server.call("/generate", GREEDY)
        text = server.call("/v1/completions", GREEDY)[1]["choices"][0]["text"]
    assert (status, reply) == (200, {"text": ["w1 w2" + text]}) and text
    assert not (tmp_path / "ran").exists()


def test_flags_of_an_old_version(checkpoint, tmp_path):
    changes = {"config.json": {"max_position_embeddings": 16384}}
    line = (
        f"--model {variant(tmp_path, str(checkpoint('llama-80')), changes)} --tensor-parallel-size 2 "
        "--disable-log-stats --dtype bfloat16 --max-model-len 8192 --swap-space 128 --disable-log-requests "
        "--enable-chunked-prefill=false"
    )
    with serving(*line.split()) as server:
        assert server.call("/v1/completions", GREEDY)[1]["usage"]["completion_tokens"] == 4
        assert server.call("/v1/models")[1]["data"][0]["max_model_len"] == 8192
        assert server.log.count("--swap-space") == server.log.count("no effect") == 1
