"""The forms that a prompt may take."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NotRequired, TypedDict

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


def split_prompts(prompts: object) -> list[Any]:
    """One prompt or a list of them, as a list. A list of numbers is one prompt."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    entries = checks.items("prompt", prompts)
    return [entries] if entries and isinstance(entries[0], Number) else entries


def unwrap(prompt: object, cache_salt: object) -> tuple[object, object]:
    """A prompt's text or token ids, and its salt."""
    if not isinstance(prompt, Mapping):
        return prompt, cache_salt
    refuse_unsupported(prompt)
    content = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if content is None:
        raise RequestError("A prompt given as a dict needs the key prompt or prompt_token_ids.", "prompt")
    return content, prompt.get("cache_salt") or cache_salt
