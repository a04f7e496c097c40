"""A checkpoint's options, from a file of any layout and from --hf-overrides."""

from typing import Any

from yoke.jsonfile import Json, typed
from yoke.model_config.kinds import KINDS

# Older files give a rule for the layers that have a window, and newer ones list them in `layer_types`.
_WINDOW_RULES = {"use_sliding_window", "max_window_layers", "sliding_window_pattern"}


def overridden(base: Json, changes: Json) -> Json:
    """Objects merge key by key. Any other value, null too, replaces the old one."""
    merged = base | changes
    for key, change in changes.items():
        if isinstance(change, dict) and isinstance(base.get(key), dict):
            merged[key] = overridden(base[key], change)
    return merged


class Options:
    """As in transformers, an absent key takes the family's default, and null stands for no value."""

    def __init__(self, values: Json) -> None:
        self.values = values

    def default(self, **defaults: Any) -> None:
        self.values = defaults | self.values

    def get(self, key: str, otherwise: Any = None) -> Any:
        return typed(self.values, key, KINDS.get(key, Any), otherwise)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def under(self, key: str) -> "Options":
        return Options(self.get(key, {}))


class TextOptions(Options):
    """The language model's. With an encoder they may lie in `text_config`; an override counts there too."""

    def __init__(self, file: Json, overrides: Json) -> None:
        self.file = Options(Options(file).get("text_config") or file)
        self.overrides = Options(overrides | Options(overrides).get("text_config", {}))
        changed = self.overrides.values
        super().__init__(self.file.values | changed)
        if _WINDOW_RULES & changed.keys() and "layer_types" not in changed:
            self.values.pop("layer_types", None)
        # Versions of transformers keep this at different levels, and may write a default in the other.
        if file.get("tie_word_embeddings") and "tie_word_embeddings" not in changed:
            self.values["tie_word_embeddings"] = file["tie_word_embeddings"]
        elif "tie_word_embeddings" in file:
            self.values.setdefault("tie_word_embeddings", file["tie_word_embeddings"])
