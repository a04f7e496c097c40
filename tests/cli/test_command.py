import signal
import socket
import subprocess
import sys
from dataclasses import fields

import pytest
from serving import YOKE

from yoke.cli.flags import read_engine_flags, read_flags
from yoke.cli.main import build_parser, main
from yoke.config import EngineConfig, flag
from yoke.server.settings import ServerConfig


def test_help_lists_every_setting_and_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "yoke", "serve", "--help"], capture_output=True, text=True
    )
    assert all(flag(entry.name) in result.stdout for entry in fields(EngineConfig) + fields(ServerConfig))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"asyncio", "msgspec", "numpy", "transformers"}


def test_flags_fill_their_tables():
    line = (
        "serve m --max-model-len 64 --no-enable-prefix-caching --gpu-mem 0.5 --served-model-name a b --port=1"
    )
    arguments = build_parser().parse_args(line.split())
    assert read_engine_flags(arguments) == EngineConfig(
        model="m", max_model_len=64, enable_prefix_caching=False, gpu_memory_utilization=0.5
    )
    assert read_flags(arguments, ServerConfig) == ServerConfig(served_model_name=("a", "b"), port=1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "COMMAND"),
        ("serve --nonsense", "--nonsense"),
        ("serve --dtype int4", "--dtype"),
        ("serve --max-num-seqs 0", "--max-num-seqs"),
        ("serve --port 70000", "--port"),
        ("serve --api-key=", "--api-key"),
        ("serve --shutdown-timeout nan", "--shutdown-timeout"),
        ("serve one --model two", "Two models"),
        ("serve ./missing --port 0", "./missing"),
        ("bench latency --input-len 0", "--input-len"),
        ("bench throughput --temperature 9", "temperature"),
        ("bench serve --request-rate 0", "--request-rate"),
        ("bench serve --base-url http://127.0.0.1:1", "127.0.0.1:1"),
        ("bench serve --base-url http://127.0.0.1:1 --model m", "trial request"),
        ("bench latency --output-json missing/out.json", "--output-json"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(line, words, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(line.split()))
    assert words in capsys.readouterr().err


def test_a_taken_port_fails_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = subprocess.run([*YOKE, "serve", "./missing", "--port", port], capture_output=True, text=True)
    assert result.returncode == 1 and f"Cannot listen on 127.0.0.1:{port}" in result.stderr
