"""Damaged command lines, config files and batch files give settings or a message, and never a traceback."""

import json
from contextlib import closing, suppress
from dataclasses import fields

from fuzzing import ODD, cases, scratch, spoil

from yoke.batch.lines import read_lines
from yoke.batch.results import Results, success
from yoke.cli.flags import read_engine_flags, read_flags
from yoke.cli.main import build_parser
from yoke.config import EngineConfig, flag
from yoke.errors import YokeError
from yoke.server.settings import ServerConfig
from yoke.vllm_settings import FOREIGN, Ignored

NAMES = [entry.name for entry in fields(EngineConfig) + fields(ServerConfig)]
NAMES += [name for name, foreign in FOREIGN.items() if not isinstance(foreign.rule, Ignored)]
WORDS = [*map(json.dumps, ODD), "", "-", "--", "nan", "inf", "1k", "1e9", "9" * 5000, "²", "a=1", "\udcff"]
WORDS += ["None", "auto", "3,1", "http://a", "[" * 5000, "a=" + "9" * 5000]
KEYS = ["", "", "", ".a", ".a.b+", ".method", ".image.count", ".num_speculative_tokens", ".a" * 2000]
CONFIG = b"""\
model: m
port: 1
served-model-name: [a, "b"]
hf-overrides: &o {a: [1, 2.5e3, 0x1f, 2001-01-01, !!str 1, ~, !!bool yes, !!int 1], ? b : {c: !!float 1}}
mm-processor-kwargs:
  <<: *o
limit-mm-per-prompt.image: 1
chat-template: |
  {{ 1 }}
"""


def accepted(parser, words):
    with suppress(SystemExit, YokeError):
        arguments = parser.parse_args(["serve", *words])
        return bool(read_engine_flags(arguments) and read_flags(arguments, ServerConfig))
    return False


def test_flags():
    def words(rng):
        name, value = flag(rng.choice(NAMES)) + rng.choice(KEYS), rng.choice(WORDS)
        return rng.choice([[name, value], [f"{name}={value}"], [name], [name[: rng.randint(3, 20)], value]])

    parser = build_parser()
    lines = (["m", *(word for _ in range(rng.randint(1, 2)) for word in words(rng))] for rng in cases(300))
    assert {accepted(parser, line) for line in lines} == {True, False}


def test_config_files(tmp_path):
    parser, path, outcomes = build_parser(), tmp_path / "config.yaml", set()
    for rng in cases(200):
        odd = {rng.choice([*NAMES, "", "-", ".a", "="]) + rng.choice(KEYS[:-1]): rng.choice(ODD)}
        path.write_bytes(rng.choice([scratch(scratch(CONFIG, rng), rng), json.dumps(odd).encode()]))
        outcomes.add(accepted(parser, ["--config", str(path)]))
    assert outcomes == {True, False}


def test_batch_files_and_their_outputs(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    entry = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}

    def finish():
        with closing(Results(str(target))) as results:
            results.write([success(line, b"{}") for line in results.resume(read_lines(str(source), ""))])
        return results.written

    for rng in cases(100):
        data = scratch("\n".join(json.dumps(spoil(entry, rng)) for _ in range(3)).encode(), rng)
        source.write_bytes(data)
        target.write_bytes(b"")
        count = finish()
        assert count == len([json.loads(line) for line in target.read_bytes().splitlines()]) >= 2
        target.write_bytes(damaged := scratch(target.read_bytes(), rng))
        try:
            assert finish() == count
        except YokeError:
            assert target.read_bytes() == damaged
