"""The state of one sequence."""

import time
from dataclasses import dataclass

import msgspec

from yoke.core.blocks import block_key, root_key
from yoke.core.grammar import Grammar
from yoke.core.messages import Add
from yoke.core.ngrams import Ngrams
from yoke.protocol import Admission
from yoke.sampling import Score


@dataclass(slots=True)
class Seat:
    """What a request has on the workers. All of it can be given up and computed again."""

    row: int
    blocks: list[int]
    unsent: tuple[int, ...]  # the last of those, which the workers have yet to be told of
    room: int  # positions that the blocks hold
    admitted: int  # leading tokens that no chunk needs to carry
    issued: int  # positions whose KV exists, or will once the steps in flight are done
    publishes_at: int  # the end of its first block that is not in the prefix cache
    steps: int = 0  # in flight
    unsure: bool = False  # of what they will bring, so nothing more is issued until they retire
    leaving: bool = False  # given up, and freed when the last of those steps retires
    shown: frozenset[bytes] = frozenset()  # the digests of the images in its last chunk


class Request:
    """What outlives any worker: the tokens so far, and how to go on."""

    def __init__(self, add: Add, arrival: int) -> None:
        self.id = add.request_id
        self.sampler = add.sampler
        self.priority = add.priority
        self.rank = (add.priority, arrival)  # lower goes first, and is preempted last
        self.tokens = list(add.prompt)
        self.prompt_length = len(add.prompt)
        self.limit = self.prompt_length + add.max_tokens
        # The last token is drawn and never read, unless the request is only a prompt.
        self.last_read = max(self.limit - 1, self.prompt_length)
        self.arrived: float | None = time.monotonic()  # until the first admission
        self.queued: float | None = None  # from the first admission until it has been delivered
        self.cached_tokens = 0  # at the first admission
        # Collected over the prompt's chunks. None when they are not wanted, or have been delivered.
        self.prompt_scores: list[Score] | None = None if add.sampler.prompt_logprobs is None else []
        self.images = add.images
        self.grammar = None if add.grammar is None else Grammar(add.grammar, self.prompt_length)
        self.ngrams: Ngrams | None = None  # made when a draft is first wanted
        self.seat: Seat | None = None
        self.ended = False
        self.crashes = 0  # of the workers, with this request in flight, since its last token
        self._keys = [root_key(add.cache_salt)]

    def key(self, index: int, block_size: int) -> bytes:
        """The prefix cache's key for a block, all of whose tokens are known."""
        while len(self._keys) < index + 2:
            start = (len(self._keys) - 1) * block_size
            images = [image for image in self.images if start <= image.start < start + block_size]
            self._keys.append(block_key(self._keys[-1], self.tokens[start : start + block_size], images))
        return self._keys[index + 1]

    def admission(self, row: int) -> Admission:
        places = tuple(msgspec.structs.replace(image, pixels=b"") for image in self.images)
        return Admission(row, self.tokens[:], self.prompt_length, self.sampler, bool(self.grammar), places)

    @property
    def reusable(self) -> int:
        """Positions that may come from the prefix cache: those whose logits nobody needs."""
        return len(self.tokens) - 1 if self.prompt_scores is None else len(self.prompt_scores)
