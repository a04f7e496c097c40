"""From settings as vLLM's users give them, by keyword, flag or variable, to an `EngineConfig`."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.log import show_logs
from yoke.vllm_settings import FOREIGN, IGNORED_VALUES, Ignored, Refused, Settings, Translated

logger = logging.getLogger(__name__)

_OWN = [entry.name for entry in fields(EngineConfig)]
# The variables that this module, the log and the server read.
VARIABLES = (
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "VLLM_API_KEY",
    "VLLM_CONFIGURE_LOGGING",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS",
    "VLLM_LOGGING_LEVEL",
)


def engine_config(
    model: object, settings: Mapping[str, Any], spell: Callable[[str], str] = str
) -> EngineConfig:
    """A value of None counts as left out. `spell` gives a setting's name as the user writes it."""
    if unknown := next((name for name in settings if name not in _OWN and name not in FOREIGN), None):
        close = get_close_matches(unknown, [*_OWN, *FOREIGN], n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(_OWN)}."
        raise StartError(f"{unknown} is not a setting of Yoke. {hint}")
    given = {name: value for name, value in settings.items() if value is not None}
    own = {name: value for name, value in given.items() if name in _OWN}
    ignored: dict[str, str] = {}  # with the reasons

    for name, value in given.items():
        if name in FOREIGN and (note := _translate(spell(name), FOREIGN[name].rule, value, own)):
            ignored[spell(name)] = note
    for name, (values, note) in IGNORED_VALUES.items():
        if own.get(name) in values:
            ignored[f"{spell(name)} {own.pop(name)}"] = note
    _respell(own)
    for name in sorted(os.environ):
        if name.startswith("VLLM_") and name not in VARIABLES:
            ignored[name] = "Yoke does not read this from the environment"

    config = EngineConfig(model=str(model), **_from_environment() | own)
    if ignored:
        _give_notice(ignored)
    return config


def _translate(name: str, rule: Ignored | Refused | Translated, value: Any, own: Settings) -> str | None:
    """Returns the reason, if the setting has no effect."""
    if isinstance(rule, Refused):
        if value and value not in rule.idle:
            words = " or ".join(word for word in rule.idle if isinstance(word, str))
            subject = f"{name} other than {words}" if words else name
            raise StartError(f"{subject} is not supported: {rule.note}.")
        return None
    return None if isinstance(rule, Translated) and rule.apply(value, own) else rule.note


def _respell(own: Settings) -> None:
    """vLLM's other ways to write a value."""
    if str(own.get("max_model_len")).lower() in ("auto", "-1"):
        del own["max_model_len"]
    if type(own.get("dtype")).__module__ == "torch":
        own["dtype"] = str(own["dtype"]).removeprefix("torch.")
    if isinstance(limits := own.get("limit_mm_per_prompt"), Mapping):
        # An entry with no count only describes the dummy input that vLLM profiles with.
        own["limit_mm_per_prompt"] = {
            kind: limit["count"] if isinstance(limit, Mapping) else limit
            for kind, limit in limits.items()
            if not isinstance(limit, Mapping) or "count" in limit
        }


def _from_environment() -> Settings:
    settings: Settings = {}
    if os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true"):
        settings["allow_long_max_model_len"] = True
    if seconds := os.environ.get(name := "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "").strip():
        if not seconds.isdecimal() or not 3 <= int(seconds[:18]) < 10**9:
            raise StartError(f"{name} must be a whole number of seconds, at least 3, not {seconds!r}.")
        settings["worker_timeout"] = int(seconds)
    return settings


def _give_notice(ignored: dict[str, str]) -> None:
    by_note: dict[str, list[str]] = {}
    for name, note in ignored.items():
        by_note.setdefault(note, []).append(name)
    show_logs()
    parts = (f"{', '.join(names)} ({note})" for note, names in by_note.items())
    logger.warning("Accepted with no effect: %s.", "; ".join(parts))
