"""How many tokens an image takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from yoke.errors import RequestError
from yoke.frontend import checks, limits

MAX_ASPECT = 200  # the models' own limit

_NAME = "mm_processor_kwargs"
_SIZE_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # areas, in spite of the names
_NO_EFFECT = ("fps", "use_fast")


@dataclass(frozen=True)
class Sizing:
    side: int  # of the square that a token covers, in pixels
    min_pixels: int
    max_pixels: int

    def updated(self, options: object) -> Self:
        """With the bounds of `mm_processor_kwargs`."""
        if not isinstance(options, Mapping) or not isinstance(size := options.get("size") or {}, Mapping):
            raise checks.invalid(_NAME, "an object such as {'max_pixels': 1003520}", options)
        bounds = {}
        for key, value in (*size.items(), *options.items()):
            name = _SIZE_KEYS.get(key) or str(key)
            if value is None or name in ("size", *_NO_EFFECT):
                continue
            if name not in _SIZE_KEYS.values():
                raise RequestError(f"{_NAME} takes min_pixels and max_pixels, not {key!s:.50}.", _NAME)
            bounds[name] = checks.integer(name, value, 1, limits.MAX_IMAGE_PIXELS)
        if bounds.get("min_pixels", 0) > bounds.get("max_pixels", math.inf):
            raise RequestError("min_pixels cannot be more than max_pixels.", _NAME)
        return replace(self, **bounds)

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Rows and columns of tokens. It rounds exactly as the models' own processor does."""
        side, area = self.side, height * width
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            rows, columns = (max(1, math.floor(length / shrink / side)) for length in (height, width))
        elif rows * columns * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            rows, columns = (math.ceil(length * grow / side) for length in (height, width))
        return rows, columns
