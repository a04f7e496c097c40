"""vLLM's way to gather the settings before the engine is made."""

from types import SimpleNamespace
from typing import Any

from yoke.config import EngineConfig


class EngineArgs(SimpleNamespace):
    """The keywords of `LLM`. They are checked when an engine is made from them."""

    def __init__(self, model: str = EngineConfig.model, **settings: Any) -> None:
        super().__init__(model=model, **settings)


AsyncEngineArgs = EngineArgs
