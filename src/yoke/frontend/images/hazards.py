"""Files that take far more work to read than their bytes and pixels suggest. Each raises a `ValueError`."""

import re
import struct
from io import BytesIO
from itertools import islice
from typing import Any

from PIL import Image, TiffImagePlugin

_MAX_READS = 2**19  # Pillow makes a few for each chunk, segment or strip, in Python
_MAX_SCANS = 100  # each passes over all of a JPEG's pixels; encoders write about ten
_MAX_NUMBERS = 2**18  # in a TIFF's directory; each becomes an object, and a strip has two
_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")  # the marker, and its length for 1 to 4 channels
_BYTE_TYPES = (1, 2, 7)
_OFFSETS = (TiffImagePlugin.STRIPOFFSETS, TiffImagePlugin.TILEOFFSETS)


class _Metered(BytesIO):
    reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads += 1
        if self.reads > _MAX_READS:
            raise ValueError("it is made of too many small parts")
        return super().read(size)


def open_file(data: bytes, formats: tuple[str, ...]) -> Image.Image:
    if data.startswith(b"\xff\xd8") and any(islice(_SCAN.finditer(data), _MAX_SCANS, None)):
        raise ValueError(f"it has more than {_MAX_SCANS} scans")
    if data.startswith((b"II", b"MM")) and _numbers(data) > _MAX_NUMBERS:
        raise ValueError("it is made of too many small parts")
    image = Image.open(_Metered(data), formats=formats)
    tags: Any = getattr(image, "tag_v2", {})
    sides = (tags.get(TiffImagePlugin.TILEWIDTH, 1), tags.get(TiffImagePlugin.TILELENGTH, 1))
    # A tile is decoded whole, however little of it is inside the image.
    if any(tile > max(1024, 2 * side) for tile, side in zip(sorted(sides), sorted(image.size), strict=True)):
        raise ValueError("its tiles are far larger than the image")
    return image


def _numbers(tiff: bytes) -> int:
    """How many the first directory holds. Pillow unpacks them before it gives the image's size."""
    order = "<" if tiff.startswith(b"II") else ">"
    start, length, entry = ("8xQ", "Q", "HHQ8x") if b"+" in tiff[2:4] else ("4xL", "H", "HHL4x")  # BigTIFF
    [place] = struct.unpack_from(order + start, tiff)
    [count] = struct.unpack_from(order + length, tiff, place)
    place += struct.calcsize(order + length)
    size = struct.calcsize(order + entry)
    entries = tiff[place : place + size * min(count, (len(tiff) - place) // size)]
    return sum(
        values if kind not in _BYTE_TYPES or tag in _OFFSETS else 1
        for tag, kind, values in struct.iter_unpack(order + entry, entries)
    )
