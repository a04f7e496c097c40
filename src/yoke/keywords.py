"""The keywords of `LLM` and `AsyncLLM`."""

from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from yoke.config import EngineConfig
from yoke.errors import StartError


def engine_config(model: object, settings: Mapping[str, Any]) -> EngineConfig:
    known = [entry.name for entry in fields(EngineConfig)]
    for name in settings:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(known)}."
            raise StartError(f"{name} is not a setting of Yoke. {hint}")
    return EngineConfig(model=str(model), **settings)
