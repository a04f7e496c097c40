"""Reads single options of a `quantization_config`. What cannot be run raises a ValueError that names it."""

from typing import Annotated, Any

from msgspec import Meta

from yoke.jsonfile import Json, typed
from yoke.quantization.scheme import Kind

_MOST = 2**24  # inputs or outputs that share a scale
_Size = Annotated[int, Meta(gt=0, le=_MOST)]


def require(options: Json, key: str, *supported: object) -> Any:
    """An option's value, in lower case. The first that is supported is the default."""
    value = typed(options, key, type(supported[0]), supported[0])
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise ValueError(f"{key} = {value} is not supported. Yoke reads {', '.join(map(str, supported))}.")
    return value


def refuse(options: Json, *keys: str) -> None:
    for key in keys:
        if options.get(key):
            raise ValueError(f"{key} is not supported.")


def names(options: Json, *keys: str) -> list[str]:
    return [name for key in keys for name in typed(options, key, list[str], [])]


def group_size(options: Json, key: str, default: int | None) -> int | None:
    """None is the whole row."""
    return None if options.get(key) == -1 else typed(options, key, _Size, default)


def block_size(options: Json, key: str) -> tuple[int, int]:
    """The first versions of compressed-tensors wrote it as "128x128"."""
    if isinstance(sizes := options[key], str):
        sizes = [int(size) if size.isdecimal() else size for size in sizes.split("x")]
    rows, columns = typed({key: sizes}, key, tuple[_Size, _Size])
    return rows, columns


def integers(options: Json, key: str, default: int) -> Kind:
    return "int4" if require(options, key, default, *{4, 8} - {default}) == 4 else "int8"
