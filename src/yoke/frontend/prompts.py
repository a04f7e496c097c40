"""The forms that a prompt may take."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple, NotRequired, TypedDict

from yoke.errors import RequestError
from yoke.frontend import checks
from yoke.frontend.unsupported import refuse_unsupported


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt


class Parts(NamedTuple):
    """A prompt of any form, with its values still to be checked."""

    content: object  # text or token ids
    images: list[object]
    image_options: object
    cache_salt: object


def split_prompts(prompts: object) -> list[Any]:
    """One prompt or a list of them, as a list. A list of numbers is one prompt."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    entries = checks.items("prompt", prompts)
    return [entries] if entries and isinstance(entries[0], Number) else entries


def unwrap(prompt: object) -> Parts:
    if not isinstance(prompt, Mapping):
        return Parts(prompt, [], {}, None)
    refuse_unsupported(prompt)
    content = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if content is None:
        raise RequestError("A prompt given as a dict needs the key prompt or prompt_token_ids.", "prompt")
    data = prompt.get("multi_modal_data")
    images = [] if data is None else _images(data)
    return Parts(content, images, prompt.get("mm_processor_kwargs") or {}, prompt.get("cache_salt"))


def _images(data: object) -> list[object]:
    if not isinstance(data, Mapping):
        raise checks.invalid("multi_modal_data", "a dict such as {'image': image}", data)
    media = {
        kind: list(given) if isinstance(given, list | tuple) else [given]
        for kind, given in data.items()
        if given is not None
    }
    for kind in media:
        if kind != "image" and media[kind]:
            raise RequestError(f"Input of type {kind!s:.50} is not supported.", "multi_modal_data")
    return media.get("image", [])
