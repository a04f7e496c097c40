"""What a checkpoint says about generation: sampling defaults and the tokens that end a reply."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yoke.errors import CheckpointError, RequestError
from yoke.frontend.params import SamplingParams
from yoke.jsonfile import read_json

_FILE = "generation_config.json"
_SAME_NAME = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "skip_special_tokens",
)
_PARAMS = {name: name for name in _SAME_NAME} | {"max_new_tokens": "max_tokens"}


@dataclass(frozen=True)
class Defaults:
    sampling: dict[str, Any]  # keywords of `SamplingParams`, for whatever a request leaves out
    max_tokens_cap: int | None  # binds even a request that asks for more
    eos_tokens: frozenset[int]


def read_defaults(folder: Path, source: str) -> Defaults:
    """`source` is the `generation_config` setting: auto, vllm or a folder."""
    named = source not in ("auto", "vllm")
    paths = [folder / "config.json"]
    if (folder / _FILE).exists():
        paths.append(folder / _FILE)
    if named:
        paths.append(Path(source).expanduser() / _FILE)
    files = {path: read_json(path) for path in paths}

    last = paths[-1]
    sampling = _sampling(last, files[last]) if source != "vllm" and last.name == _FILE else {}
    return Defaults(
        sampling=sampling,
        max_tokens_cap=sampling.get("max_tokens") if named else None,
        eos_tokens=frozenset(token for path in files for token in _eos_tokens(path, files[path])),
    )


def _sampling(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    sampling = {param: content[key] for key, param in _PARAMS.items() if content.get(key) is not None}
    try:
        SamplingParams(**sampling)
    except RequestError as error:
        raise CheckpointError(f"{path}: {error} `--generation-config vllm` ignores these defaults.") from None
    return sampling


def _eos_tokens(path: Path, content: dict[str, Any]) -> list[int]:
    eos = content.get("eos_token_id")
    tokens = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if any(type(token) is not int for token in tokens):
        raise CheckpointError(f"{path}: eos_token_id must be an integer or a list of integers, not {eos!r}.")
    return tokens
