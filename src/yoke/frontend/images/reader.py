"""Joins a prompt's images with the placeholders among its tokens."""

import hashlib
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from yoke.config import EngineConfig
from yoke.errors import RequestError, StartError
from yoke.frontend import limits
from yoke.frontend.images.sizing import MAX_ASPECT, Sizing
from yoke.image import Image
from yoke.model_config import Vision

_FIELD = "multi_modal_data"

_decoding = threading.Semaphore(4)  # the largest image takes most of a gigabyte meanwhile


@dataclass(frozen=True)
class Layout:
    """A prompt's images before they are decoded, when it is still cheap to refuse."""

    tokens: list[int]  # with one placeholder for each image
    sources: list[object]  # not kept open, as a header may unpack to many times its file's size
    places: list[int]  # of the placeholders
    counts: list[int]  # of the tokens that each stands for
    sizing: Sizing

    @property
    def length(self) -> int:
        return len(self.tokens) + sum(self.counts) - len(self.counts)

    def expanded(self) -> list[int]:
        tokens = list(self.tokens)
        for place, count in zip(self.places[::-1], self.counts[::-1], strict=True):
            tokens[place:place] = [tokens[place]] * (count - 1)
        return tokens


class ImageReader:
    """Safe to use from several threads. Its calls block, on the network too."""

    def __init__(self, vision: Vision, config: EngineConfig) -> None:
        self._vision = vision
        self._most = config.limit_mm_per_prompt.get("image", limits.MAX_IMAGES)
        self._allow_private = config.allow_private_media
        sizing = Sizing(vision.patch_size * vision.merge_size, vision.min_pixels, vision.max_pixels)
        try:
            self._sizing = sizing.updated(config.mm_processor_kwargs)
        except RequestError as error:
            raise StartError(str(error)) from None

    def lay_out(self, tokens: list[int], sources: list[object], options: object) -> Layout | None:
        """None for a prompt without images. `options` are its `mm_processor_kwargs`."""
        placeholder = self._vision.image_token
        if len(sources) > self._most:
            raise RequestError(
                f"The prompt has {len(sources)} images; the limit is {self._most} "
                "(see --limit-mm-per-prompt).",
                _FIELD,
            )
        if tokens.count(placeholder) != len(sources):
            raise RequestError(
                f"The prompt has {len(sources)} images, but {tokens.count(placeholder)} placeholders for "
                f"them (<|image_pad|>, token {placeholder}). Each image needs exactly one.",
                _FIELD,
            )
        if not sources:
            return None
        sizing = self._sizing.updated(options)
        with _naming_the_field():
            sources, sizes = self._measure(sources)
        # A quarter turn, which decoding may bring, does not change a count.
        counts = [math.prod(sizing.grid(height, width)) for width, height in sizes]
        # The workers keep memory for the largest image that the engine's own bounds allow.
        most = self._sizing.max_pixels // sizing.side**2
        for number, (count, (width, height)) in enumerate(zip(counts, sizes, strict=True), 1):
            if count > max(most, math.prod(self._sizing.grid(height, width))):
                raise RequestError(
                    f"With these bounds image {number} takes {count} tokens; the limit is {most} "
                    "(see --mm-processor-kwargs).",
                    "mm_processor_kwargs",
                )
        places = [place for place, token in enumerate(tokens) if token == placeholder]
        return Layout(tokens, sources, places, counts, sizing)

    def decode(self, layout: Layout) -> tuple[Image, ...]:
        from yoke.frontend.images.decode import open_image, upright_rgb

        images, growth, side = [], 0, layout.sizing.side
        for number, (place, count) in enumerate(zip(layout.places, layout.counts, strict=True), 1):
            with _decoding, _naming_the_field():
                picture = upright_rgb(number, open_image(number, layout.sources[number - 1]))
                rows, columns = layout.sizing.grid(picture.height, picture.width)
                if rows * columns != count:
                    raise RequestError(f"Image {number} is not of the size that its header gives.")
                picture = picture.resize((columns * side, rows * side), self._vision.resample)
            pixels = picture.tobytes()
            digest = hashlib.sha256(b"%dx%d:" % picture.size)
            digest.update(pixels)
            images.append(Image(place + growth, rows, columns, pixels, digest.digest()))
            growth += count - 1
        return tuple(images)

    def _measure(self, sources: list[object]) -> tuple[list[object], list[tuple[int, int]]]:
        """The sources, with files in the place of URLs, and the width and height of each."""
        # Not at the top, where Pillow, numpy and aiohttp would delay every start.
        from yoke.frontend.images.decode import open_image
        from yoke.frontend.images.fetch import read_urls

        numbered = dict(enumerate(sources, 1))
        urls = {number: source for number, source in numbered.items() if isinstance(source, str)}
        numbered |= read_urls(urls, self._allow_private)
        sizes = [open_image(number, source).size for number, source in numbered.items()]
        for number, (width, height) in enumerate(sizes, 1):
            if max(width, height) > MAX_ASPECT * min(width, height):
                raise RequestError(
                    f"Image {number} has {width} x {height} pixels. One side may be at most "
                    f"{MAX_ASPECT} times the other."
                )
        pixels = sum(map(math.prod, sizes))
        if pixels > limits.MAX_PROMPT_IMAGE_PIXELS:
            raise RequestError(
                f"Together the images have {pixels} pixels; the limit is {limits.MAX_PROMPT_IMAGE_PIXELS}."
            )
        return list(numbered.values()), sizes


@contextmanager
def _naming_the_field() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.param = _FIELD
        raise
