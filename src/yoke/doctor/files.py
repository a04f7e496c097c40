"""Checks a checkpoint's files without reading their weights, or importing torch."""

import zipfile
from pathlib import Path

import safetensors

from yoke.errors import CheckpointError
from yoke.hub import weight_files


def check_weight_files(folder: Path) -> int:
    """Both formats end where their headers say, so a cut download shows. Returns the bytes in all."""
    files = weight_files(folder)
    for path in files:
        try:
            with (
                safetensors.safe_open(path, "np") if path.suffix == ".safetensors" else zipfile.ZipFile(path)
            ):
                pass
        except (OSError, safetensors.SafetensorError, zipfile.BadZipFile) as error:
            raise CheckpointError.unreadable(path, error) from None
    return sum(path.stat().st_size for path in files)
