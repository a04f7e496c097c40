"""From a model's name to the files that hold it."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from yoke.config import EngineConfig
from yoke.errors import CheckpointError, StartError
from yoke.jsonfile import read_json
from yoke.model_config import read_model_config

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
    return _find(config.model, "config.json", lambda: _download(config, weights))


def locate_tokenizer(config: EngineConfig) -> Path:
    """The folder of --tokenizer, or else the model's."""
    name = config.tokenizer
    if name is None or name == config.model:
        return locate(config, weights=False)
    return _find(name, "tokenizer.json", lambda: _fetch(config, name, _SMALL_FILES, None))


def _find(name: str, landmark: str, download: Callable[[], Path]) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists():
        raise StartError(f"{name} is a file. Name the folder that holds {landmark}.", "model-not-found")
    if name.startswith((".", "/", "~")):
        raise StartError(f"The model folder {name} does not exist.", "model-not-found")
    reminder = threading.Timer(_REMINDER_SECONDS, logger.info, ["Still fetching %s from the hub.", name])
    reminder.start()
    try:
        return download()
    except StartError:
        raise
    except Exception as error:  # the hub client also lets its HTTP library's errors through
        cause = " ".join(str(error).split())
        raise StartError(
            f"{name} is not a folder, and the hub did not supply it: {cause}", "model-not-found"
        ) from None
    finally:
        reminder.cancel()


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


def _download(config: EngineConfig, weights: bool) -> Path:
    folder = _fetch(config, config.model, _SMALL_FILES, config.revision)
    read_model_config(folder, config)  # refuse an unsupported model before its weights are downloaded
    commit = folder.name
    if not weights:
        return folder
    for entry in _WEIGHT_ENTRIES:
        if (folder / entry).exists() or (_fetch(config, config.model, [entry], commit) / entry).exists():
            if missing := [name for name in _listed(folder / entry) if not (folder / name).exists()]:
                _fetch(config, config.model, missing, commit)
            break
    return folder


def _fetch(config: EngineConfig, repository: str, names: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars() if names is _SMALL_FILES else nullcontext():
        return Path(
            snapshot_download(
                repository, revision=revision, cache_dir=config.download_dir, allow_patterns=names
            )
        )
