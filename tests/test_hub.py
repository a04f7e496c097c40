"""Models by hub id: the real client, against a hub on loopback that can fail in several ways."""

import hashlib
import json
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

from yoke import repository
from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.hub import SHAPES, locate, locate_tokenizer

NAME = "team/model"
CONFIG = (SHAPES["Tiny"] / "config.json").read_text()
INDEX = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
NEEDED = {
    "config.json": CONFIG,
    "tokenizer.json": "{}",
    "model.safetensors.index.json": INDEX,
    "1.safetensors": "one",
    "2.safetensors": "two",
}
UNNEEDED = {"pytorch_model.bin": "the same weights", "modeling.py": "code", "onnx/model.onnx": "graph"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        hub.asked.append(self.path)
        api = parts[:2] == ["api", "models"]
        name, rest = "/".join(parts[2 * api :][:2]), parts[2 * api + 2 :]
        action, revision, *path = rest if len(rest) > 1 else (None, None)
        commit, allowed = hub.refs.get(revision, revision), self.headers["Authorization"] == "Bearer key"
        if action in hub.silent:
            hub.closing.wait()
            self.answer(404)  # or the client would go on trying
        elif hub.status:
            self.answer(hub.status)
        elif name != NAME or (hub.private and not allowed):
            self.answer(404, X_Error_Code="RepoNotFound")
        elif commit not in hub.commits:
            self.answer(404, X_Error_Code="RevisionNotFound")
        elif action == "revision":
            self.answer(200, json.dumps({"id": NAME, "sha": commit}))
        elif action == "tree":
            files = hub.commits[commit].items()
            tree = [
                {"type": "file", "path": at, "size": len(text), "oid": digest(text)} for at, text in files
            ]
            self.answer(200, json.dumps(tree))
        elif (hub.gated and not allowed) or path == [hub.withheld]:
            self.answer(401, X_Error_Code="GatedRepo")
        else:
            text = hub.commits[commit]["/".join(path)]
            self.answer(200, text, ETag=digest(text), X_Repo_Commit=commit)

    do_HEAD = do_GET

    def answer(self, status, text="", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(text)}).items():
            self.send_header(name.replace("_", "-"), value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(text.encode() if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    silent, status, private, gated, withheld = (), None, False, False, None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs, self.asked, self.closing = {}, {}, [], threading.Event()

    def push(self, changes, branch="main"):
        files = NEEDED | UNNEEDED | changes
        self.refs[branch] = commit = digest(json.dumps(files))
        self.commits[commit] = files
        return commit


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "a stranger's")
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        hub.push({})
        yield hub
        hub.closing.set()
        hub.shutdown()


def contents(model=NAME, weights=True, **settings):
    folder = locate(EngineConfig(model=model, **settings), weights=weights)
    return {path.name: path.read_text() for path in folder.iterdir()}


def refusal(**settings):
    with pytest.raises(StartError) as caught:
        contents(**settings)
    return str(caught.value)


def test_only_what_is_needed_is_downloaded_and_a_cached_start_asks_once(hub):
    assert contents(weights=False).keys() == {"config.json", "tokenizer.json"}
    assert contents() == NEEDED
    hub.asked.clear()
    assert contents() == contents(revision=hub.refs["main"]) == NEEDED
    assert hub.asked == [f"/api/models/{NAME}/revision/main"]


def test_revisions_are_followed(hub, tmp_path):
    first = hub.refs["main"]
    assert contents() == NEEDED
    hub.push({"2.safetensors": "new"})
    hub.push({"2.safetensors": "proposed"}, "refs/pr/1")
    for revision, text in {None: "new", "refs/pr/1": "proposed", first: "two"}.items():
        assert contents(revision=revision)["2.safetensors"] == text
    assert "Revision Not Found" in refusal(revision="absent")
    config = EngineConfig(model="Tiny", tokenizer=NAME, download_dir=str(tmp_path / "other"))
    assert locate_tokenizer(config).is_relative_to(tmp_path / "other")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("revision", "no answer in 0.3 s"),
        ("tree", "no answer in 0.3 s"),
        (503, "503"),
        (None, "HF_HUB_OFFLINE"),
    ],
)
def test_a_failing_hub_stops_only_a_start_that_needs_it(hub, monkeypatch, tmp_path, caplog, fault, reason):
    contents()
    hub.push({"2.safetensors": "new"})
    hub.asked.clear()
    if isinstance(fault, str):
        hub.silent = [fault]
        monkeypatch.setattr(repository, "_SECONDS", 0.3)
        monkeypatch.setattr(repository, "_SECONDS_IF_CACHED", 0.3)
    hub.status = fault if isinstance(fault, int) else None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault is None)
    assert contents() == NEEDED
    assert reason in refusal(download_dir=str(tmp_path / "empty"))
    assert bool(hub.asked) == bool(fault)


def test_an_update_replaces_the_cached_model_only_when_it_is_complete(hub, monkeypatch):
    contents()
    hub.push({"1.safetensors": "uno", "2.safetensors": "dos"})
    contents(weights=False)
    hub.withheld = "2.safetensors"
    assert contents() == NEEDED
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert contents() == NEEDED
    hub.withheld = None
    assert contents()["2.safetensors"] == "dos"


@pytest.mark.parametrize(("lost", "listed"), [("tokenizer.json", True), ("2.safetensors", False)])
def test_a_partial_copy_is_refused_offline_and_completed_online(hub, monkeypatch, lost, listed):
    folder = locate(EngineConfig(model=NAME))
    (folder / lost).unlink()
    if not listed:
        shutil.rmtree(folder.parents[1] / "trees")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "no complete copy" in refusal()
    assert contents() == NEEDED


@pytest.mark.parametrize(("kind", "reason"), [("private", "Repository Not Found"), ("gated", "gated repo")])
def test_a_closed_model_needs_the_token(hub, monkeypatch, kind, reason):
    setattr(hub, kind, True)
    assert reason in refusal()
    monkeypatch.setenv("HF_TOKEN", "key")
    assert contents() == NEEDED
    hub.push({"2.safetensors": "new"})
    assert contents()["2.safetensors"] == "new"


def test_an_unsupported_model_is_refused_before_its_weights(hub):
    hub.push({"config.json": '{"model_type": "bert"}'})
    assert "'bert' is not supported" in refusal()
    assert not any("safetensors" in path for path in hub.asked)


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "file").touch()
    assert "--download-dir" in refusal(download_dir=str(tmp_path / "file"))
