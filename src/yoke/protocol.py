"""All that passes between the core and a worker, and how it is framed. Nothing is pickled.

    Station ->                         (from the worker's own host)
    Load ->      <- Probing ... Proved
    Proceed ->   <- Loading ... Loaded
    Allocate ->  <- Ready
    Step ->      <- StepResult         (in order, several in flight; only the rank that samples answers)

Every worker gets the same commands, but for `Pixels` before a step and `Masks` after it.
A worker sends a `Heartbeat` each second, and may answer anything with `Failed`, after which it exits.
"""

import struct
from collections.abc import Sequence
from typing import Literal

import msgspec

from yoke.config import EngineConfig
from yoke.errors import YokeError
from yoke.image import Image
from yoke.model_config import ModelConfig
from yoke.sampling import Sampler, Score
from yoke.shard import Plan


class Station(msgspec.Struct, tag=True):
    """What only the worker's host knows. It never crosses a network."""

    rank: int
    folder: str
    threads: int
    cpus: list[int]
    memory: int  # a descriptor of the memory that this host's workers share
    address: str  # of this host, as the others reach it
    cards: list[str]  # the UUIDs of the cards that this host's workers use
    card: int | None  # this worker's among them, or None on the CPU


class Load(msgspec.Struct, tag=True):
    config: EngineConfig
    model: ModelConfig
    plan: Plan
    workarounds: list[str] = []  # by their names in `yoke.workarounds`
    measure: bool = False  # time the collectives


class Probing(msgspec.Struct, tag=True):
    subject: Literal["connecting", "collectives", "graphs"]  # the first is NCCL's own start


class Timing(msgspec.Struct):
    """Of one sum over the stage."""

    size: int  # bytes
    seconds: float


class Proved(msgspec.Struct, tag=True):
    timings: list[Timing]


class Proceed(msgspec.Struct, tag=True):
    """Every rank has passed, so weights may be read."""


class Notice(msgspec.Struct, tag=True):
    """Part of the rendezvous: a worker posts it, and the core passes it to all."""

    key: str
    value: bytes


class Heartbeat(msgspec.Struct, tag=True):
    progress: int  # changes for as long as the worker gets anything done


class Loading(msgspec.Struct, tag=True):
    """One more layer is loaded."""


class Loaded(msgspec.Struct, tag=True):
    free_bytes: int  # on a card, with the room for a step's activations and for graphs already taken off
    total_bytes: int  # of the card; 0 for a host's memory
    token_bytes: int  # of KV, over this worker's layers
    unread: list[str]  # tensors of the checkpoint that this worker did not need


class Allocate(msgspec.Struct, tag=True):
    blocks: int
    max_model_len: int


class Ready(msgspec.Struct, tag=True):
    backend: str  # a description, for the log
    pid: int


class Failed(msgspec.Struct, tag=True):
    message: str
    cause: str | None = None  # its id in `yoke.causes`, if that is known

    @classmethod
    def of(cls, error: YokeError) -> "Failed":
        return cls(str(error), error.cause)


class Admission(msgspec.Struct, array_like=True):
    """A request takes a row, and keeps it until it ends or is preempted."""

    row: int
    tokens: list[int]  # the prompt, and any output from before a preemption
    prompt_length: int
    sampler: Sampler
    guided: bool = False  # by a grammar, so each of its draws is sent a mask
    images: tuple[Image, ...] = ()  # without their pixels


class Chunk(msgspec.Struct, array_like=True, gc=False):
    """Compute the KV of a row's positions [start, stop)."""

    row: int
    start: int
    stop: int
    # Tokens since the admission, ending at `stop`. Empty when the worker drew the token itself, in a
    # step whose result the core has not seen yet.
    tokens: tuple[int, ...]  # tuples, since an empty one costs nothing to make
    blocks: tuple[int, ...]  # appended to the row's blocks
    draws: int  # draw the token after each of this many last positions: 0, 1, or one more than a draft has
    score_prompt: bool  # score the prompt tokens that these positions predict


def images_in(images: Sequence[Image], chunk: Chunk) -> list[Image]:
    return [image for image in images if image.start < chunk.stop and chunk.start < image.stop]


class Step(msgspec.Struct, tag=True):
    """Changes only. A step with no chunks is valid."""

    epoch: int  # counts the workers' starts
    number: int
    admissions: list[Admission] = []
    chunks: list[Chunk] = []
    # By digest, of the images that a chunk reaches and its row's last did not. They travel as `Pixels`.
    pixels: dict[bytes, bytes] = {}


class Parcel(msgspec.Struct, tag=True):
    """Bulk that only one worker needs, and gets."""

    rank: int


class Pixels(Parcel):
    """One image of the next step, so that no frame grows with the number of images."""

    digest: bytes
    pixels: bytes


class Masks(Parcel):
    """Some of a step's masks: by row, one for each draw from the first on, or for fewer."""

    step: int
    rows: dict[int, list[bytes]]


# Drawn in place of a token:
NOT_FINITE = -1  # the logits hold NaN or infinity
NONE_ALLOWED = -2  # every token is banned
UNMASKED = -3  # the grammar's mask did not come, so the draw is void


class StepResult(msgspec.Struct, tag=True):
    epoch: int
    number: int
    tokens: dict[int, int] = {}  # by row, each chunk's last draw
    checks: dict[int, list[int]] = {}  # the draws before it, at the positions of a draft
    scores: dict[int, list[Score]] = {}  # one for each draw
    prompt_scores: dict[int, list[Score]] = {}


Command = Load | Notice | Proceed | Allocate | Step | Pixels | Masks
Report = Heartbeat | Notice | Probing | Proved | Loading | Loaded | Ready | Failed | StepResult

HEADER = struct.Struct("<I")  # the length of the MessagePack body that follows
_encoder = msgspec.msgpack.Encoder()


def frame(message: msgspec.Struct) -> bytes:
    body = _encoder.encode(message)
    return HEADER.pack(len(body)) + body
