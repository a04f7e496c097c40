"""The manual's examples run, and its links lead somewhere.

One server and one `LLM` stand for all those that the examples start. A command that would start an engine
goes through the real parser and the checks of its settings instead.
"""

import json
import re
import shlex
import subprocess
import tomllib
from contextlib import ExitStack
from functools import cache
from itertools import dropwhile, groupby
from pathlib import Path

import pytest
import yaml
from folders import SMOL
from PIL import Image
from serving import YOKE, serving

import yoke
from yoke.cli.flags import read_engine_flags, read_flags
from yoke.cli.main import build_parser, main
from yoke.keywords import engine_config
from yoke.server.settings import ServerConfig

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
DEFAULT_URL = "http://127.0.0.1:8000"
BRIEF = {"max_new_tokens": 48, "temperature": 0}
# Nothing of these can be checked here.
NOT_RUN = {"docker", "export", "pytest"}


def blocks(*languages):
    found = ((page, match) for page in PAGES for match in FENCE.finditer(page.read_text()))
    return [(page, match[2]) for page, match in found if match[1] in languages]


def commands():
    """Each command's words, without its variables and redirections."""
    for page, text in blocks("sh"):
        script = re.sub(r" (2>&1|[<>] \S+)", "", text.replace("\\\n", "")).replace("\n", "\n;")
        lexer = shlex.shlex(script, posix=True, punctuation_chars=";|&")
        lexer.whitespace_split = True
        for between, group in groupby(lexer, lambda word: re.fullmatch("[;|&]+", word) is not None):
            words = list(dropwhile(re.compile("[A-Z_]+=").match, group))
            if words and not between:
                yield pytest.param(words, id=f"{page.stem}: {' '.join(words[:3])}")


@pytest.fixture(scope="module")
def server():
    with serving(SMOL, "--override-generation-config", json.dumps(BRIEF)) as server:
        yield server


@pytest.fixture(scope="module")
def shared_llm(checkpoint):
    """Stands for `LLM`. A tiny random checkpoint plays the models that read images."""
    with ExitStack() as stack:
        start = cache(lambda model, LLM=yoke.LLM: stack.enter_context(LLM(model)))

        def llm(model, **settings):
            engine_config(model, settings)
            return start(str(checkpoint("qwen2-vl")) if "VL" in model else model)

        yield llm


def parse(words):
    arguments = build_parser().parse_args(words)
    if "positional_model" in arguments:
        read_engine_flags(arguments)
    if words[0] == "serve":
        read_flags(arguments, ServerConfig)


@pytest.mark.parametrize("words", list(commands()))
def test_commands(words, request, capsys):
    program, rest = Path(words[0]).name, words[1:]
    if program == "curl":
        url = request.getfixturevalue("server").url
        reply = subprocess.check_output([word.replace(DEFAULT_URL, url) for word in [*words, "-fsS"]])
        assert b'"error"' not in reply
    elif program == "make":
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True)
    elif program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert project["name"] not in " ".join(rest), "Yoke is not on PyPI."
        assert set(re.findall(r"[\[,](\w+)", " ".join(rest))) <= set(project["optional-dependencies"])
    elif program == "python":
        assert rest[0] == "-m" or (ROOT / rest[0]).exists()
    elif program != "yoke":
        assert program in NOT_RUN
    elif rest[0] in ("chat", "complete"):
        url = request.getfixturevalue("server").url
        assert subprocess.check_output([*YOKE, *rest, "--url", f"{url}/v1"], input=b"Hello\n").strip()
    elif rest[0] == "collect-env" or (rest[0] == "plan" and "--devices" in rest):
        assert main([{"MODEL": "Qwen2-7B"}.get(word, word) for word in rest]) == 0
        assert capsys.readouterr().out
    else:
        parse(rest)


@pytest.mark.parametrize("page", sorted({page for page, _ in blocks("python")}), ids=lambda page: page.stem)
def test_python(page, server, shared_llm, tmp_path, monkeypatch):
    """A page's examples run in order, as one script."""
    monkeypatch.setattr(yoke, "LLM", shared_llm)
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (84, 56), "teal").save("photo.jpg")
    script = "\n".join(text for source, text in blocks("python") if source == page)
    exec(compile(script.replace(DEFAULT_URL, server.url), page.name, "exec"), {"__name__": "__main__"})


def test_files(server, tmp_path):
    for _, text in blocks("json"):
        if {"url", "body"} <= (value := json.loads(text)).keys():  # a line of a batch file
            assert server.call(value["url"], value["body"])[0] == 200
    for _, text in blocks("yaml"):
        if "model" in (value := yaml.safe_load(text)):
            (tmp_path / "config.yaml").write_text(text)
            parse(["serve", "--config", str(tmp_path / "config.yaml")])
        for probe in (value[key] for key in value if key.endswith("Probe")):
            assert "tcpSocket" in probe or server.call(probe["httpGet"]["path"])[0] == 200
    for _, text in blocks("ini"):
        parse(shlex.split(re.search(r"^ExecStart=(.*)", text.replace("\\\n", ""), re.MULTILINE)[1])[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = re.sub(r"`[^`\n]*`", "code", FENCE.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                link
            )
    if page.parent.name == "docs":
        assert f"(docs/{page.name})" in (ROOT / "README.md").read_text()
