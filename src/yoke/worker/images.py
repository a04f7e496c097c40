"""What images add to a batch: M-RoPE's coordinates, and the vision encoder's features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from torch import Tensor

from yoke.backends.batch import IMAGE, Batch, Indices
from yoke.image import Image
from yoke.protocol import Admission, Chunk, images_in

_Run = tuple[int, Image, slice]  # an index in the batch, and the tokens of an image that lie from there on


@dataclass(slots=True)
class _Prompt:
    images: Sequence[Image]
    coordinates: Indices  # [3, positions], up to the last image's end
    shift: int  # from a later position to its coordinates
    pixels: dict[bytes, bytes] = field(default_factory=dict)  # of the images in the row's last chunk


class ImageTable:
    def __init__(self, batch: Batch, encode: Callable[[Image], Tensor] | None) -> None:
        """Only the rank with the vision encoder has `encode`, and gets pixels."""
        self._batch, self._encode = batch, encode
        self._prompts: dict[int, _Prompt] = {}  # by row
        # Those of the last step that had images, by digest. The next chunk of an image finds them here,
        # and so does a request whose cached prefix ends inside the image that the one before it brought.
        self._features: dict[bytes, Tensor] = {}

    def admit(self, admission: Admission) -> None:
        self._prompts.pop(admission.row, None)
        if admission.images:
            known = coordinates(admission.images)
            # Text after the last image goes on from that image's largest coordinate.
            shift = int(known[:, -1].max()) + 1 - known.shape[1]
            self._prompts[admission.row] = _Prompt(admission.images, known, shift)

    def fill_batch(self, chunks: Sequence[Chunk], pixels: Mapping[bytes, bytes]) -> None:
        """After `RowTable.fill_batch`."""
        batch, count = self._batch, self._batch.token_count[0]
        batch.coordinates[:, :count] = batch.positions[:count]
        batch.features.clear()
        if not self._prompts:
            return
        runs: list[_Run] = []
        shifts = [prompt.shift if (prompt := self._prompts.get(chunk.row)) else 0 for chunk in chunks]
        batch.coordinates[:, :count] += np.repeat(shifts, np.diff(batch.starts[: len(chunks) + 1]))
        for chunk, first in zip(chunks, batch.starts.tolist(), strict=False):
            if prompt := self._prompts.get(chunk.row):
                if chunk.start < prompt.coordinates.shape[1]:
                    runs += self._place(prompt, chunk, first, pixels)
                else:
                    prompt.pixels.clear()
        if runs and self._encode:
            needed = {image.digest for _, image, _ in runs}
            self._features = {digest: self._features[digest] for digest in needed & self._features.keys()}
            for index, image, part in runs:
                if image.digest not in self._features:
                    self._features[image.digest] = self._encode(image)
                batch.features.append((index, self._features[image.digest][part]))

    def _place(self, prompt: _Prompt, chunk: Chunk, first: int, pixels: Mapping[bytes, bytes]) -> list[_Run]:
        """For a chunk that starts before the last image's end, at index `first` of the batch."""
        known = prompt.coordinates[:, chunk.start : chunk.stop]
        self._batch.coordinates[:, first : first + known.shape[1]] = known
        images, runs = images_in(prompt.images, chunk), []
        if self._encode:
            held = {**prompt.pixels, **pixels}
            prompt.pixels = {image.digest: held[image.digest] for image in images}
        for image in images:
            start, stop = max(image.start, chunk.start), min(image.stop, chunk.stop)
            index = first + start - chunk.start
            self._batch.tokens[index : index + stop - start] = IMAGE
            whole = msgspec.structs.replace(image, pixels=prompt.pixels.get(image.digest, b""))
            runs.append((index, whole, slice(start - image.start, stop - image.start)))
        return runs


def coordinates(images: Sequence[Image]) -> Indices:
    """Time, height and width, up to the last image's end.

    Text counts up in all three. An image's tokens share a time, and take up as much as its longer side.
    So no coordinate is above its position, and none is outside RoPE's table.
    """
    parts, position, origin = [], 0, 0
    for image in images:
        if image.start < position or min(image.rows, image.columns) < 1:
            raise IndexError("an image is empty, or starts before the last one's end")
        parts.append(np.tile(origin + np.arange(image.start - position), (3, 1)))
        origin += image.start - position
        parts.append(origin + np.indices((1, image.rows, image.columns)).reshape(3, -1))
        position, origin = image.stop, origin + max(image.rows, image.columns)
    return np.concatenate(parts, axis=1)
