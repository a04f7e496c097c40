"""Regular expressions for the names of modules. A checkpoint brings its own, so their cost is bounded."""

import math
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from yoke.errors import StartError

HEAD = r"(.*\.)?lm_head$"

_SECONDS = 2  # of this process's CPU time, for one name
_MOST_COPIES = 10_000  # the compiler writes a counted repeat out


def any_of(names: Iterable[str]) -> str:
    """One pattern for a list that may have thousands of names. With none, it matches nothing."""
    return f"(?:{'|'.join(map(re.escape, names)) or '(?!)'})"


def matches(pattern: str, name: str) -> bool:
    """At the start of the name."""
    try:
        return compiled(pattern).match(name, timeout=_SECONDS) is not None
    except TimeoutError:
        raise _refusal(pattern, "it takes too long to match") from None


@cache
def compiled(pattern: str) -> Any:
    import regex  # type: ignore[import-untyped]  # unlike `re`, it has a time limit

    if math.prod(max(1, float(count)) for count in re.findall(r"\{\s*(\d+)", pattern)) > _MOST_COPIES:
        raise _refusal(pattern, "it repeats too often")
    try:
        return regex.compile(pattern)
    except (RecursionError, regex.error) as error:
        raise _refusal(pattern, str(error)) from None


def _refusal(pattern: str, reason: str) -> StartError:
    message = f"The pattern {pattern[:100]!r} of the quantization_config is not supported: {reason}."
    return StartError(message, "model-unsupported")
