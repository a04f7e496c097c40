"""Checks of single values. Each returns a plain built-in, or raises a `RequestError` naming the field."""

import math
import reprlib
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from yoke.errors import RequestError


def invalid(name: str, expected: str, value: object) -> RequestError:
    return RequestError(f"{name} must be {expected}, not {reprlib.repr(value)}.", name)


def integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}" * (low > -math.inf)
        raise invalid(name, f"an integer{bounds}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):  # NaN fails every comparison, so test for being inside
        raise invalid(name, f"a number from {low:g} to {high:g}", value)
    return float(value)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid(name, "true or false", value)
    return value


def text(name: str, value: object, longest: float = math.inf) -> str:
    if not isinstance(value, str):
        raise invalid(name, "a string", value)
    if len(value) > longest:
        raise RequestError(f"{name} has {len(value)} characters; the limit is {longest}.", name)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} has a lone surrogate at character {error.start}.", name) from None
    return value


def items(name: str, value: object, most: float = math.inf) -> list[Any]:
    if not isinstance(value, Collection) or isinstance(value, str | bytes | Mapping):
        raise invalid(name, "a list", value)
    if len(value) > most:
        raise RequestError(f"{name} has {len(value)} entries; the limit is {most}.", name)
    return list(value)


def token_ids(name: str, ids: list[Any], vocab_size: int) -> list[int]:
    if set(map(type, ids)) != {int}:
        for sample in dict(zip(map(type, ids), ids, strict=True)).values():  # one of each type
            integer(name, sample)
        ids = list(map(int, ids))
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{name} has the token id {token}, outside the vocabulary (0 to {vocab_size - 1}).", name
            )
    return ids
