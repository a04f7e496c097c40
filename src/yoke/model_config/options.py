"""The language model's options, from a file of any layout and from --hf-overrides."""

from typing import Any

Json = dict[str, Any]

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
    """A model with an encoder may keep these in `text_config`. An override counts there or at the top.

    As in transformers, an absent key takes the family's default, and null stands for no value.
    """

    def __init__(self, file: Json, overrides: Json) -> None:
        self.file: Json = file.get("text_config") or file
        self.overrides: Json = overrides | (overrides.get("text_config") or {})
        self._values = self.file | self.overrides
        if _WINDOW_RULES & self.overrides.keys() and "layer_types" not in self.overrides:
            self._values.pop("layer_types", None)
        # Versions of transformers keep this at different levels, and may write a default in the other.
        if file.get("tie_word_embeddings") and "tie_word_embeddings" not in self.overrides:
            self._values["tie_word_embeddings"] = True
        elif "tie_word_embeddings" in file:
            self._values.setdefault("tie_word_embeddings", file["tie_word_embeddings"])

    def default(self, **defaults: Any) -> None:
        self._values = defaults | self._values

    def get(self, key: str, otherwise: Any = None) -> Any:
        value = self._values.get(key)
        return otherwise if value is None else value

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value
