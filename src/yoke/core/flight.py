"""A step, from when it is scheduled until it retires."""

from dataclasses import dataclass, field

from yoke.core.request import Request, Seat
from yoke.image import Image
from yoke.protocol import Admission, Chunk, Step, images_in

# Token ids in a step's admissions, which a worker takes in at a few million a second. The many choices of a
# long cached prompt cost few tokens of the budget, and would otherwise stall it until it counts as hung.
_CROWDED = 2**19


@dataclass(slots=True)
class Flight:
    """`requests` and `chunks` run in parallel."""

    number: int
    admissions: list[Admission] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    pixels: dict[bytes, bytes] = field(default_factory=dict)
    tokens: int = 0
    _ids: int = 0
    _images: dict[bytes, int] = field(default_factory=dict)  # the tokens of each that a chunk reaches

    @property
    def is_crowded(self) -> bool:
        return self._ids >= _CROWDED

    def admit(self, request: Request, row: int) -> None:
        sampler = request.sampler
        lists = (request.tokens, sampler.allowed_tokens or (), sampler.logit_bias, *sampler.bad_words)
        self._ids += sum(map(len, lists))
        self.admissions.append(request.admission(row))

    def fits_images(self, request: Request, chunk: Chunk, budget: int) -> bool:
        """An image is encoded whole, however little of it a chunk reaches. The first chunk's always fit."""
        images = self._images | _sizes(images_in(request.images, chunk))
        return len(self._images) in (0, len(images)) or sum(images.values()) <= budget

    def show_images(self, request: Request, seat: Seat, chunk: Chunk) -> None:
        """Pixels go with the first chunk that reaches them, so an image in a cached prefix is never sent."""
        if not seat.shown and chunk.start >= request.prompt_length:
            return
        images = images_in(request.images, chunk)
        self.pixels |= {image.digest: image.pixels for image in images if image.digest not in seat.shown}
        self._images |= _sizes(images)
        seat.shown = frozenset(image.digest for image in images)

    def step(self, epoch: int) -> Step:
        return Step(epoch, self.number, self.admissions, self.chunks, self.pixels)


def _sizes(images: list[Image]) -> dict[bytes, int]:
    return {image.digest: image.rows * image.columns for image in images}
