"""The JSON files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

from yoke.errors import StartError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StartError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return content
