"""vLLM's command lines, config files and keywords, as far as the settings that they give."""

import json
import logging
import os
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from folders import windows_file

from yoke.batch.settings import BatchConfig
from yoke.cli.flags import read_engine_flags, read_flags
from yoke.cli.main import build_parser, main
from yoke.config import EngineConfig, flag
from yoke.errors import StartError
from yoke.keywords import VARIABLES, engine_config
from yoke.server.settings import ServerConfig
from yoke.vllm_settings import FOREIGN, IGNORED_VALUES, YOKE_ONLY, Ignored, Refused, Translated

DOCS = Path(__file__).parents[2] / "docs" / "from-vllm.md"
PARSER = build_parser()
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture(autouse=True)
def notices(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("yoke"), "handlers", [handler])
    return lines


def read(line):
    arguments = PARSER.parse_args(["serve", *shlex.split(line)])
    return read_engine_flags(arguments), read_flags(arguments, ServerConfig)


def complaint(capsys, line):
    with pytest.raises((SystemExit, StartError)) as caught:
        read(line)
    return capsys.readouterr().err + str(caught.value)


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--model m --tensor_parallel_size=2", {"tensor_parallel_size": 2}),
        ("m --tensor 4 --gpu_mem .5", {"tensor_parallel_size": 4, "gpu_memory_utilization": 0.5}),
        ("m -tp=2 --tensor-s 3,1", {"tensor_parallel_size": 2, "tensor_split": "3,1"}),
        ("--enforce-eager m", {"enforce_eager": True}),
        ("--enforce-eager True m", {"enforce_eager": True}),
        ("--enable-prefix-caching False m", {"enable_prefix_caching": False}),
        ("m --enable_prefix_caching=FALSE", {"enable_prefix_caching": False}),
        ("m --no_enable_prefix", {"enable_prefix_caching": False}),
        ("m --no-enforce-eager=false", {"enforce_eager": True}),
        ("m --enforce-eager --enforce-eager 0", {}),
        ("m --max-model-len 32k", {"max_model_len": 32000}),
        ("m --max-model-len=32K", {"max_model_len": 32768}),
        ("m --max-num-batched-tokens 25.6k", {"max_num_batched_tokens": 25600}),
        ("m --kv-cache-memory-bytes 1.5G", {"kv_cache_memory_bytes": 3 << 29}),
        ("--max-model-len -1 m", {}),
        ("m --max-model-len auto -q None --seed None", {}),
        (
            "m --chat-template '--a_b {{x}}' --revision=a_b",
            {"chat_template": "--a_b {{x}}", "revision": "a_b"},
        ),
        (
            """m --hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c_d true --hf-overrides.e=x""",
            {"hf_overrides": {"a": {"b": 1, "c_d": True}, "e": "x"}},
        ),
        ("m --hf-overrides.l+ 1 --hf-overrides.l+=-2,x", {"hf_overrides": {"l": [1, -2, "x"]}}),
        ("m --limit-mm-per-prompt image=4,video=0", {"limit_mm_per_prompt": {"image": 4, "video": 0}}),
        ("m --limit-mm-per-prompt.image.count 2", {"limit_mm_per_prompt": {"image": 2}}),
        (
            f"m --rope-scaling '{json.dumps(YARN)}' --rope-theta 1e6 --hf-overrides.x 1",
            {"hf_overrides": {"x": 1, "rope_scaling": YARN, "rope_theta": 1e6}},
        ),
        ("m -sc.method ngram -sc.num_speculative_tokens 3", {"num_speculative_tokens": 3}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("--worker-use-ray m", {"distributed_executor_backend": "ray"}),
        ("m --revision r --tokenizer-revision r", {"revision": "r"}),
        (
            "m --task generate --kv-cache-dtype auto --no-enable-lora --kv-transfer-config {}",
            {},
        ),
    ],
)
def test_spellings_give_their_settings_without_a_notice(line, settings, notices):
    assert read(line)[0] == EngineConfig(model="m", **settings)
    assert not notices


def test_a_list_is_words_or_json():
    config, server = read("""--allowed-origins '["http://a", "http://b"]' m --api-key x y --api_key=z""")
    assert (config.model, server.api_key) == ("m", ("x", "y", "z"))
    assert server.allowed_origins == ("http://a", "http://b")


def test_flags_with_no_meaning_share_one_notice(notices, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V1", "1")
    config, server = read(
        "--trust-remote-code m --swap-space 128 --disable-log-requests --enable-chunked-prefill=false -O3 "
        """-cc.mode=3 -ep --disable-log-stats --block-size 8 --speculative-config '{"method": "eagle"}'"""
    )
    assert config == EngineConfig(model="m") and server == ServerConfig(disable_log_stats=True)
    [notice] = notices
    for name in ("--trust-remote-code", "--swap-space", "--enable-chunked-prefill", "--speculative-config"):
        assert name in notice
    assert "--block-size 8" in notice and "VLLM_USE_V1" in notice and "--disable-log-stats" not in notice


@pytest.mark.parametrize("command", ["serve", "plan", "doctor", "run-batch", "bench throughput"])
def test_each_ignored_or_refused_name_is_so_as_a_flag_and_as_a_keyword(command, notices):
    tables = {"serve": ServerConfig, "doctor": ServerConfig, "run-batch": BatchConfig}
    own = {entry.name for entry in fields(tables.get(command, EngineConfig))}
    assert {entry.name for entry in fields(ServerConfig)} <= FOREIGN.keys()
    assert not FOREIGN.keys() & {entry.name for entry in fields(EngineConfig)}
    assert {entry.name for entry in fields(EngineConfig)} >= YOKE_ONLY
    for name, foreign in FOREIGN.items():
        words = [*command.split(), "m", flag(name)] + ["x"] * (not foreign.switch)
        ways = {name: lambda name=name: engine_config("m", {name: "x"})}
        if name not in own:
            ways[flag(name)] = lambda words=words: read_engine_flags(PARSER.parse_args(words))
        for spelling, build in ways.items():
            if isinstance(foreign.rule, Refused):
                with pytest.raises(StartError, match=f"^{spelling} .*not supported"):
                    build()
            elif isinstance(foreign.rule, Ignored):
                assert build() == EngineConfig(model="m")
                assert spelling in notices.pop() and not notices


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--max-model-lem 5", "Did you mean --max-model-len?"),
        ("--max-num 5", "--max-num-seqs, --max-num-batched-tokens"),
        ("--enforce-eager=maybe", "true or false"),
        ("--max-model-len 1.5", "whole number"),
        ("--max-model-len 9999999999T", "64-bit"),
        ("--api-key k model", "Put the model first"),
        ("--seed x", "--seed"),
        ("--hf-overrides {a:1}", "not JSON"),
        ("--hf-overrides [1]", "not a JSON object"),
        ("--hf-overrides.a NaN", "only what JSON can"),
        ("--hf-overrides.a --seed 1", "needs a value"),
        ("--seed.a 1", "not a JSON flag"),
        ("--allowed-origins [*]", "JSON list"),
        ("--limit-mm-per-prompt.image -1", "counts"),
        ("--rope-theta x", "--rope-theta"),
        ("--rope-scaling yarn", "--rope-scaling"),
        ("--kv-cache-dtype fp8", "--kv-cache-dtype other than auto"),
        ("--load-format gguf", "--load-format"),
        ("--distributed-executor-backend external_launcher", "--distributed-executor-backend"),
        ("--tokenizer-revision other", "--tokenizer-revision"),
    ],
)
def test_a_bad_flag_is_named(line, words, capsys):
    assert words in complaint(capsys, line)


def test_keywords_take_what_vllm_takes(notices):
    settings = {"dtype": torch.bfloat16, "max_model_len": "8K", "enforce_eager": None, "rope_scaling": YARN}
    config = engine_config(Path("m"), settings | {"trust_remote_code": True, "swap_space": 0})
    assert config == EngineConfig(
        model="m", dtype="bfloat16", max_model_len=8192, hf_overrides={"rope_scaling": YARN}
    )
    assert len(notices) == 1 and "trust_remote_code" in notices[0] and "swap_space" in notices[0]
    for value in (lambda config: config, {"a": object()}, {"a": 2**70}):
        with pytest.raises(StartError, match="hf-overrides"):
            engine_config("m", {"hf_overrides": value})


def test_variables_fill_what_no_flag_says(monkeypatch, notices):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "300")
    assert read("m")[0] == EngineConfig(model="m", allow_long_max_model_len=True, worker_timeout=300)
    assert read("m --worker-timeout 9")[0].worker_timeout == 9 and not notices


CONFIG = """\
# A comment
model: from-file
port: 9000
Max_Model_Len: 32K
enable-prefix-caching: no
enforce-eager: true
enable-lora: true
seed:
api-key: 0123
served-model-name: [a, 1.10]
hf-overrides:
  rope_theta: 1e6
  name: é
default-chat-template-kwargs.enable_thinking: false
"""


@pytest.mark.parametrize("save", [str.encode, windows_file, lambda text: text.encode("utf-16")])
def test_the_command_line_comes_before_the_file_and_that_before_defaults(tmp_path, save):
    (path := tmp_path / "config.yaml").write_bytes(save(CONFIG))
    saved = {
        "max_model_len": 32768,
        "enable_prefix_caching": False,
        "hf_overrides": {"rope_theta": 1e6, "name": "é"},
        "default_chat_template_kwargs": {"enable_thinking": False},
    }
    assert read(f"--config {path} --no-enable-lora") == (
        EngineConfig(model="from-file", enforce_eager=True, **saved),
        ServerConfig(port=9000, api_key=("0123",), served_model_name=("a", "1.10")),
    )
    line = f"--port 8000 m --enforce-eager false --config={path} --served-model-name c --enable-lora=0"
    assert read(line) == (
        EngineConfig(model="m", **saved),
        ServerConfig(api_key=("0123",), served_model_name=("c",)),
    )


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"port: 1\nprot: 2", "line 2: --prot is not a known flag"),
        (b"port: one", "line 1: argument --port"),
        (b"max-num-seqs: 1\n\nmax_num_seqs: 2", "line 3: max_num_seqs was already set on line 1"),
        (b"port: 1\n\tseed: 2", "line 2, is not valid YAML"),
        (b"--port 1", "max-model-len: 8192"),
        (b"model: caf\xe9", "not UTF-8"),
        (b"config: other.yaml", "belongs on the command line"),
        (b"api-key:", "leave the server open"),
        (b"hf-overrides: {a: !!python/name:os.getcwd }", "not valid YAML"),
        (b"hf-overrides: &a {b: *a}", "more than"),
        (b"", "it is empty"),
        ("port:\xa01\nseed: 2".encode(), "no-break space"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, capsys, data, words):
    path = tmp_path / "config.yaml"
    if data is not None:
        path.write_bytes(data)
    assert words in (message := complaint(capsys, f"--config {path}")) and str(path) in message


def test_a_bad_file_ends_the_command_without_a_traceback(capsys):
    assert main(["serve", "--config", "missing.yaml"]) == 1
    assert "missing.yaml" in capsys.readouterr().err


def table(kind):
    rows = {}
    for name, foreign in FOREIGN.items():
        if isinstance(foreign.rule, kind):
            short = f" (`{foreign.short}`)" if foreign.short else ""
            idle = [f"`{word}`" for word in getattr(foreign.rule, "idle", ()) if isinstance(word, str)]
            allowed = f" other than {' or '.join(idle)}" if idle else ""
            rows.setdefault(foreign.rule.note, []).append(f"`{flag(name)}`{short}{allowed}")
    if kind is Ignored:
        for name, (values, note) in IGNORED_VALUES.items():
            rows[note] = [f"`{flag(name)}` of {' or '.join(f'`{value}`' for value in values)}"]
    return "".join(f"| {', '.join(names)} | {note} |\n" for note, names in rows.items())


def test_the_docs_show_the_table():
    text = DOCS.read_text()
    for kind in (Translated, Ignored, Refused):
        assert f"|-|-|\n{table(kind)}\n" in text, f"Put these rows in {DOCS.name}:\n{table(kind)}"
    shown = set(re.findall(r"`(--[\w-]+)`", text))
    assert shown >= {flag(entry.name) for entry in fields(EngineConfig) + fields(ServerConfig)}
    assert all(name in text for name in VARIABLES)
