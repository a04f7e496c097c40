import random
from collections import Counter

import pytest

from yoke.core.blocks import BlockPool, block_key, root_key


@pytest.mark.parametrize("seed", range(20))
def test_blocks_are_never_lost_and_shared_only_under_their_key(seed):
    rng, pool = random.Random(seed), BlockPool(12)
    holdings, contents = [], {}
    for _ in range(400):
        if holdings and rng.random() < 0.45:
            pool.release(holdings.pop(rng.randrange(len(holdings))))
        else:
            keys = [root_key("")]
            for _ in range(rng.randint(1, 5)):
                keys.append(block_key(keys[-1], [rng.randrange(2)]))
            hits = pool.cached_prefix(keys[1:])
            assert [contents[block] for block in hits] == keys[1 : 1 + len(hits)]
            in_use = {block for held in holdings for block in held}
            blocks = pool.take(len(keys) - 1 - len(hits), hits)
            assert (blocks is None) == (len(in_use | set(hits)) + len(keys) - 1 - len(hits) > pool.size)
            if blocks:
                assert not in_use & set(blocks[len(hits) :]) and max(Counter(blocks).values()) == 1
                for block, key in zip(blocks, keys[1:], strict=True):
                    contents[block] = key
                    if rng.random() < 0.8:
                        pool.publish(block, key)
                holdings.append(blocks)
        assert pool.free == pool.size - len({block for held in holdings for block in held})


def test_used_memory_is_handed_out_before_fresh_memory():
    pool = BlockPool(1000)
    for _ in range(50):
        blocks = pool.take(3)
        pool.release(blocks)
    assert set(blocks) == {0, 1, 2}


def test_the_prefix_that_waited_longest_loses_its_tail_first():
    pool = BlockPool(4)
    for keys in ([b"a", b"aa"], [b"b", b"bb"]):
        blocks = pool.take(2)
        for block, key in zip(blocks, keys, strict=True):
            pool.publish(block, key)
        pool.release(blocks)
    pool.take(1)
    assert [len(pool.cached_prefix(keys)) for keys in ([b"a", b"aa"], [b"b", b"bb"])] == [1, 2]
