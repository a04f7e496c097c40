"""Yoke: an LLM inference and serving engine.

Every worker imports this package, so the public names are loaded when they are first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yoke.errors import EngineError as EngineError
    from yoke.errors import OverloadedError as OverloadedError
    from yoke.errors import RequestError as RequestError
    from yoke.errors import StartError as StartError
    from yoke.errors import YokeError as YokeError
    from yoke.frontend.async_llm import AsyncLLM as AsyncLLM
    from yoke.frontend.async_llm import AsyncLLMEngine as AsyncLLMEngine
    from yoke.frontend.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from yoke.frontend.engine_args import EngineArgs as EngineArgs
    from yoke.frontend.llm import LLM as LLM
    from yoke.frontend.outputs import CompletionOutput as CompletionOutput
    from yoke.frontend.outputs import Logprob as Logprob
    from yoke.frontend.outputs import RequestOutput as RequestOutput
    from yoke.frontend.params import RequestOutputKind as RequestOutputKind
    from yoke.frontend.params import SamplingParams as SamplingParams
    from yoke.frontend.prompts import TextPrompt as TextPrompt
    from yoke.frontend.prompts import TokensPrompt as TokensPrompt
    from yoke.frontend.structured import GuidedDecodingParams as GuidedDecodingParams
    from yoke.frontend.structured import StructuredOutputsParams as StructuredOutputsParams

from yoke.version import __version__ as __version__

_EXPORTS = {
    "errors": ("EngineError", "OverloadedError", "RequestError", "StartError", "YokeError"),
    "frontend.async_llm": ("AsyncLLM", "AsyncLLMEngine"),
    "frontend.engine_args": ("AsyncEngineArgs", "EngineArgs"),
    "frontend.llm": ("LLM",),
    "frontend.outputs": ("CompletionOutput", "Logprob", "RequestOutput"),
    "frontend.params": ("RequestOutputKind", "SamplingParams"),
    "frontend.prompts": ("TextPrompt", "TokensPrompt"),
    "frontend.structured": ("GuidedDecodingParams", "StructuredOutputsParams"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'yoke' has no attribute {name!r}")
    return getattr(import_module(f"yoke.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
