"""What must be the same on all nodes: the version, the checkpoint and the settings."""

import hashlib
import importlib.metadata
import json
from dataclasses import fields
from pathlib import Path

from yoke.config import EngineConfig, flag
from yoke.errors import CheckpointError, StartError
from yoke.hub import weight_files
from yoke.jsonfile import read_json
from yoke.version import __version__

# These may differ between nodes. The model's files are compared, and not its name.
_OWN = {
    "model",
    "revision",
    "tokenizer",
    "download_dir",
    "node_rank",
    "node_devices",
    "master_addr",
    "master_port",
    "join_timeout",
}
_PIECE, _PIECES = 1 << 16, 1 << 13
_YOKE, _TORCH = "Yoke's version", "torch's version"


def gather_facts(config: EngineConfig, folder: Path, *, defaults: bool) -> dict[str, str]:
    """A node leaves out its `defaults`, the settings that it was not given, and so takes the head's."""
    facts = {
        _YOKE: __version__,
        _TORCH: importlib.metadata.version("torch").partition("+")[0],
        "the checkpoint's config.json": _digest(read_json(folder / "config.json")),
        "the checkpoint's weights": _fingerprint(
            [] if config.load_format == "dummy" else weight_files(folder)
        ),
    }
    unset = EngineConfig()
    for entry in fields(config):
        value = getattr(config, entry.name)
        if entry.name not in _OWN and (defaults or value != getattr(unset, entry.name)):
            text = json.dumps(value, sort_keys=True) if isinstance(value, dict) else str(value)
            facts[flag(entry.name)] = text if len(text) <= 200 else f"{text[:200]}... ({_digest(value)})"
    return facts


def check_facts(head: dict[str, str], node: dict[str, str]) -> None:
    if differing := [name for name in node if head.get(name) != node[name]]:
        told = (
            f"{name} is {node[name]} on the node, but {head.get(name, 'unknown')} on the head"
            for name in differing
        )
        cause = "node-version-skew" if {_YOKE, _TORCH}.intersection(differing) else "node-refused"
        raise StartError("; ".join(told) + ".", cause)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _fingerprint(files: list[Path]) -> str:
    """Of every byte up to 512 MiB. Beyond that, of as much in evenly spread pieces, so it stays quick."""
    digest = hashlib.sha256()
    try:
        sizes = [path.stat().st_size for path in files]
        for path, size in zip(files, sizes, strict=True):
            digest.update(str(size).encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(_PIECE, sum(sizes) // _PIECES)):
                    file.seek(offset)
                    digest.update(file.read(_PIECE))
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return digest.hexdigest()[:12]
