"""The KV blocks: who uses them, and which of them hold a prefix that can be used again."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from yoke.image import Image


def block_key(previous: bytes, tokens: Sequence[int], images: Iterable[Image] = ()) -> bytes:
    """Names a full block by all that shaped its KV: its tokens, the images that start in it, and the key
    before it.
    """
    content = previous + array("q", tokens).tobytes()
    for image in images:
        content += array("q", (image.start, image.rows, image.columns)).tobytes() + image.digest
    return hashlib.sha256(content).digest()


def root_key(salt: str) -> bytes:
    return hashlib.sha256(b"salt:" + salt.encode()).digest()


class BlockPool:
    """Each block is in use, blank (free, with nothing to reuse) or idle (free, but still cached).

    Blank blocks go out first, the most recently used before the never used, so memory is touched
    only as it is needed. Then the idle block that has waited longest is evicted.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def cached_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of leading keys that is cached."""
        blocks = []
        for key in keys:
            if key not in self._by_key:
                break
            blocks.append(self._by_key[key])
        return blocks

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The cached blocks `shared`, then `count` others. Takes all of them, or none."""
        if count + sum(block in self._idle for block in shared) > self.free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._blank.pop() if self._blank else self._evict() for _ in range(count))]
        for block in blocks:
            self._users[block] += 1
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block for reuse. It must never be written again while it has this key."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Tail first: a block is of no use once the one before it has been evicted.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._key_of.pop(block)]
        return block
