"""What a checkpoint says about generation: sampling defaults and the tokens that end a reply."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yoke.errors import CheckpointError, RequestError, StartError
from yoke.frontend import checks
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


def read_defaults(folder: Path, source: str, override: dict[str, Any] | None = None) -> Defaults:
    """`source` is the `generation_config` setting: auto, vllm or a folder. `override` goes on top."""
    named = source not in ("auto", "vllm")
    paths = [folder / "config.json"]
    if (folder / _FILE).exists():
        paths.append(folder / _FILE)
    if named:
        paths.append(Path(source).expanduser() / _FILE)

    sampling: dict[str, Any] = {}
    eos_tokens: set[int] = set()
    for path in paths:
        content = read_json(path)
        try:
            eos_tokens |= _eos_tokens(content)
            if isinstance(nested := content.get("text_config"), dict):
                eos_tokens |= _eos_tokens(nested)
        except RequestError as error:
            raise CheckpointError(f"{path}: {error}") from None
        if path is paths[-1] and source != "vllm" and path.name == _FILE:
            try:
                sampling = _sampling(content)
            except RequestError as error:
                raise CheckpointError(
                    f"{path}: {error} `--generation-config vllm` ignores these defaults."
                ) from None

    override = override or {}
    if unknown := override.keys() - {*_PARAMS, "eos_token_id"}:
        raise StartError(
            f"--override-generation-config takes {', '.join(_PARAMS)} and eos_token_id, not {min(unknown)}."
        )
    try:
        sampling |= _sampling(override)
        eos_tokens |= _eos_tokens(override)
    except RequestError as error:
        raise StartError(f"--override-generation-config: {error}") from None
    capped = named or override.get("max_new_tokens") is not None
    return Defaults(sampling, sampling.get("max_tokens") if capped else None, frozenset(eos_tokens))


def _sampling(content: dict[str, Any]) -> dict[str, Any]:
    sampling = {param: content[key] for key, param in _PARAMS.items() if content.get(key) is not None}
    SamplingParams(**sampling)
    return sampling


def _eos_tokens(content: dict[str, Any]) -> set[int]:
    eos = content.get("eos_token_id")
    tokens = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if any(type(token) is not int for token in tokens):
        raise checks.invalid("eos_token_id", "an integer or a list of integers", eos)
    return set(tokens)
