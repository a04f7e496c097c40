"""From a model's name to the files that hold it."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from yoke.config import EngineConfig
from yoke.errors import CheckpointError, StartError
from yoke.jsonfile import read_json
from yoke.model_config import read_model_config

if TYPE_CHECKING:
    from yoke.repository import Fetch

logger = logging.getLogger(__name__)

_REMINDER_SECONDS = 10
# In order of preference: a repository often holds the same weights in several forms.
_WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "quant_config.json",
]
# Well-known models without their weights: a folder with a config.json for each.
SHAPES = {folder.name: folder for folder in sorted((Path(__file__).parent / "shapes").iterdir())}


def locate(config: EngineConfig, *, weights: bool = True) -> Path:
    """The model's folder, downloaded first if the name is a hub id."""
    weights = weights and config.load_format != "dummy"
    if config.model in SHAPES and not Path(config.model).exists():
        if weights:
            raise StartError(
                f"{config.model} is only a shape. Add --load-format dummy, or give the model's full hub id."
            )
        return SHAPES[config.model]
    return _local(config.model, "config.json") or _remote(
        config, config.model, config.revision, partial(_gather_model, config, weights), whole=weights
    )


def locate_tokenizer(config: EngineConfig) -> Path:
    """The folder of --tokenizer, or else the model's."""
    name = config.tokenizer
    if name is None or name == config.model:
        return locate(config, weights=False)
    return _local(name, "tokenizer.json") or _remote(
        config, name, None, lambda fetch: fetch(_SMALL_FILES), whole=True
    )


def weight_files(folder: Path) -> list[Path]:
    """The one set of files that holds the weights."""
    for entry in _WEIGHT_ENTRIES:
        if (folder / entry).exists():
            return [folder / name for name in _listed(folder / entry)]
    raise CheckpointError(f"{folder} has no weights. It needs one of {', '.join(_WEIGHT_ENTRIES)}.")


def _listed(entry: Path) -> list[str]:
    if entry.suffix != ".json":
        return [entry.name]
    shards = read_json(entry).get("weight_map")
    if not isinstance(shards, dict):
        raise CheckpointError(f"{entry} has no weight_map.")
    return sorted({str(name) for name in shards.values()})


def _local(name: str, landmark: str) -> Path | None:
    """None if the name can only be a hub id."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists():
        raise StartError(f"{name} is a file. Name the folder that holds {landmark}.", "model-not-found")
    if name.startswith((".", "/", "~")):
        raise StartError(f"The model folder {name} does not exist.", "model-not-found")
    return None


def _remote(
    config: EngineConfig, name: str, revision: str | None, gather: Callable[["Fetch"], Path], *, whole: bool
) -> Path:
    from yoke.repository import Repository

    reminder = threading.Timer(_REMINDER_SECONDS, logger.info, ["Still fetching %s from the hub.", name])
    reminder.start()
    try:
        return Repository(name, revision, config.download_dir).obtain(gather, whole=whole)
    finally:
        reminder.cancel()


def _gather_model(config: EngineConfig, weights: bool, fetch: "Fetch") -> Path:
    folder = fetch(_SMALL_FILES)
    read_model_config(folder, config)  # refuse an unsupported model before its weights are downloaded
    if weights:
        for entry in _WEIGHT_ENTRIES:
            if (fetch([entry]) / entry).exists():
                fetch(_listed(folder / entry))
                break
        if missing := [path for path in weight_files(folder) if not path.exists()]:
            raise CheckpointError(f"{missing[0]} is missing.")
    return folder
