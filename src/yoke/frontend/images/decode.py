"""From an image as people have it to upright RGB."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from yoke.errors import RequestError
from yoke.frontend import limits
from yoke.frontend.images.hazards import open_file

# Pillow reads many more, with decoders that see little use or that start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix")
_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(number: int, source: object) -> Image.Image:
    """An image of an allowed size. Of a file, only the header has been read."""
    with _blaming(number):
        if isinstance(source, Image.Image):
            image = source
        elif isinstance(source, np.ndarray):
            image = _from_array(source)
        elif isinstance(source, bytes):
            image = _from_file(source)
        else:
            raise ValueError(
                f"it is a {type(source).__name__}, not a PIL image, a numpy array, bytes or a URL"
            )
    if not 0 < image.width * image.height <= limits.MAX_IMAGE_PIXELS:
        raise RequestError(
            f"Image {number} has {image.width} x {image.height} pixels; "
            f"the limit is {limits.MAX_IMAGE_PIXELS}."
        )
    return image


def upright_rgb(number: int, image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it on white. The pixels of `image` are left alone."""
    with _blaming(number):
        image.load()
        turn = None
        with suppress(SyntaxError, struct.error, TypeError, ValueError):  # viewers ignore damaged EXIF too
            turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        if image.mode in ("I", "F"):
            raise ValueError("its samples are signed or have 32 bits, so their range is unknown")
        if image.mode.startswith("I;16"):  # `convert` would clip it to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            picture, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
            image.paste(picture, mask=picture)
        if image.mode != "RGB":
            image = image.convert("RGB")
        return image if turn is None else image.transpose(turn)


def _from_array(array: np.ndarray) -> Image.Image:
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[0] in channels and array.shape[2] not in channels:
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            f"an array must be uint8, of shape (height, width) or with 1, 3 or 4 channels, "
            f"not {array.dtype} of shape {array.shape}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _from_file(data: bytes) -> Image.Image:
    try:
        return open_file(data, _FORMATS)
    except (UnidentifiedImageError, struct.error):
        kind = "a HEIC file" if data[4:12] in _HEIC_BRANDS else "damaged or of another format"
        raise ValueError(f"it is {kind}, and Yoke reads {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it has more pixels than the limit of {limits.MAX_IMAGE_PIXELS}") from None


@contextmanager
def _blaming(number: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file makes a decoder fail in any way
        raise RequestError(f"Cannot read image {number}: {str(error).rstrip('.'):.300}.") from None
