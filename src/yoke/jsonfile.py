"""The JSON files of a checkpoint."""

import json
import reprlib
from pathlib import Path
from typing import Any

import msgspec

from yoke.errors import CheckpointError

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except (RecursionError, ValueError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return content


def typed(content: Json, key: str, kind: Any, otherwise: Any = None) -> Any:
    """A value of a msgspec type, or `otherwise` if it is absent or null. A ValueError names the key."""
    if (value := content.get(key)) is None:
        return otherwise
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{key} = {reprlib.repr(value)} is not supported. {error}.") from None


def present(content: Json) -> Json:
    return {key: value for key, value in content.items() if value is not None}
