"""Real checkpoints, and copies of them with some files changed."""

import json
from functools import cache

from yoke.config import EngineConfig
from yoke.hub import locate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def folder_of(model):
    return locate(EngineConfig(model=model))


def variant(target, model, changes):
    """Link a model's files into `target`. A change is bytes, keys to merge into JSON, or None to remove."""
    target.mkdir(exist_ok=True)
    source = folder_of(model)
    for path in source.iterdir():
        if path.name not in changes:
            (target / path.name).symlink_to(path)
    for name, change in changes.items():
        if isinstance(change, dict):
            (target / name).write_text(json.dumps(json.loads((source / name).read_bytes()) | change))
        elif change is not None:
            (target / name).write_bytes(change)
    return target


def windows_file(text):
    """Text as Notepad saves it."""
    return text.replace("\n", "\r\n").encode("utf-8-sig")
