"""Each operation against the reference back end, on awkward shapes."""

import math
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from rigs import LLAMA, dummy_config, open_backend

from yoke.backends.base import Heads
from yoke.backends.batch import Batch, stand_in
from yoke.backends.cuda import rowwise
from yoke.backends.cuda.attention import Attention
from yoke.backends.cuda.inputs import Inputs
from yoke.backends.reference.backend import Dense
from yoke.layers.rope import rotation_table
from yoke.model_config import Rope, read_model_config
from yoke.protocol import NOT_FINITE, Admission, Chunk
from yoke.sampling import Sampler
from yoke.shard import Span
from yoke.worker.rows import RowTable

pytestmark = pytest.mark.triton


@pytest.fixture
def reference(tmp_path):
    torch.manual_seed(0)
    return open_backend(dummy_config(tmp_path, LLAMA), read_model_config(tmp_path), None)[0]


def noise(card, dtype, *shape):
    """The same numbers, on the card and in float32."""
    values = torch.randn(shape).to(getattr(torch, dtype))
    return values.to(card.device, copy=True), values.float()


def assert_close(got, expected):
    tolerance = 4 * torch.finfo(got.dtype).eps
    torch.testing.assert_close(got.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def heads(queries, group, size, window=None):
    return Heads(
        Span(*queries), Span(queries[0] // group, math.ceil(queries[1] / group)), group, size, window
    )


def attend(card, dtype, reference, heads, block_size, rope, contexts, steps, pieces=6, padding=0):
    """Rows start with `contexts` in a cache that is otherwise NaN. A step lists each row's new tokens."""
    longest = max(map(sum, zip(contexts, *steps, strict=True)))
    row_blocks = math.ceil(longest / block_size)
    blocks = torch.randperm(len(contexts) * row_blocks).view(len(contexts), -1)
    batch = Batch(max(map(sum, steps)) + padding, len(contexts), row_blocks, block_size)
    table = RowTable(batch, 1, blocks.numel(), longest)
    attention = Attention(card, heads)
    inputs = Inputs(card, batch, attention.tile_tokens, pieces)
    rotation = rotation_table(Rope(1e4, "default"), heads.size, longest) if rope else None

    exact_cache = reference.cache(heads, blocks.numel(), block_size).fill_(math.nan)
    for row, context in enumerate(contexts):
        table.admit(Admission(row, [0] * longest, longest, Sampler()))
        slots = (blocks[row, :, None] * block_size + torch.arange(block_size)).flatten()[:context]
        exact_cache[slots] = noise(card, dtype, context, *exact_cache.shape[1:])[1]
    cache = exact_cache.flatten(1, 2).transpose(0, 1).contiguous().to(card.device, getattr(torch, dtype))

    chunks = [
        Chunk(row, 0, stop, [], blocks[row].tolist(), False, False) for row, stop in enumerate(contexts)
    ]
    for step in steps:
        for chunk, length in zip(chunks, step, strict=True):
            chunk.start, chunk.stop = chunk.stop, chunk.stop + length
        table.fill_batch(chunks)
        chunks = [msgspec.structs.replace(chunk, blocks=[]) for chunk in chunks]
        shape = inputs.fill(inputs.padded(len(step) + padding) if max(step) == 1 else None)
        qkv, exact = noise(card, dtype, shape.tokens, (len(heads.queries) + 2 * len(heads.kv)) * heads.size)
        got = attention(qkv, heads, cache, rope and rotation.to(card.device), inputs.tables(shape))
        reference.capture(SimpleNamespace(forward=lambda: None), batch)
        reference.forward()
        assert_close(got[: sum(step)], reference.attention(exact[: sum(step)], heads, exact_cache, rotation))
    written = cache.float().cpu().transpose(0, 1).reshape(exact_cache.shape)
    assert torch.equal(written.isnan(), exact_cache.isnan())


@pytest.mark.parametrize(
    ("heads", "block_size", "rope"),
    [
        (heads((0, 8), 4, 128), 64, True),
        (heads((5, 16), 7, 80), 48, True),  # part of a group, a whole one, and part of a third
        (heads((0, 1), 1, 256), 16, None),
        (heads((0, 19), 19, 16), 32, True),  # more heads to a group than a decode tile has rows
        (heads((0, 3), 3, 48, window=70), 16, True),
        (heads((0, 2), 2, 64, window=1), 16, None),
        (heads((4, 4), 2, 64), 16, True),
    ],
    ids=["128", "uneven-80", "256", "group-19", "window-70", "window-1", "no-heads"],
)
def test_attention(card, dtype, reference, heads, block_size, rope):
    steps = [(1, 21, 3, 1), (1, 1, 1, 1)]
    attend(card, dtype, reference, heads, block_size, rope, (255, 120, 0, 0), steps, padding=2)


def test_a_context_in_many_pieces(card, dtype, reference):
    attend(card, dtype, reference, heads((0, 2), 2, 32), 16, True, (1100,), [(1,)], pieces=128)


def test_a_cache_beyond_32_bit_offsets(card, dtype):
    """A context of one token gives back its value. On the host, only the pages that are touched exist."""
    layer, blocks = heads((0, 1), 1, 64), 2**20 + 1
    cache = torch.empty(2, blocks * 16, 64, dtype=getattr(torch, dtype), device=card.device)
    batch = Batch(1, 1, 1, 16)
    table = RowTable(batch, 1, blocks, 16)
    table.admit(Admission(0, [0], 1, Sampler()))
    table.fill_batch([Chunk(0, 0, 1, [], [blocks - 1], False, False)])
    inputs = Inputs(card, batch, 1, 1)
    qkv, exact = noise(card, dtype, 1, 3 * 64)
    assert_close(
        Attention(card, layer)(qkv, layer, cache, None, inputs.tables(inputs.fill(None))), exact[:, 128:]
    )
    assert_close(cache[:, -16].flatten(), exact[0, 64:])


@pytest.mark.parametrize("width", [7, 4096, 5130])
@pytest.mark.parametrize(("adds", "centered"), [(False, False), (True, False), (True, True)])
def test_add_and_norm(card, dtype, reference, width, adds, centered):
    (x, exact), (addend, exact_addend) = (noise(card, dtype, 2, width) for _ in range(2))
    weight, bias = torch.randn(width), torch.randn(width) if centered else None
    on_card = [None if vector is None else vector.to(card.device) for vector in (weight, bias)]
    got = rowwise.add_and_norm(x, addend if adds else None, *on_card, 1e-5)
    assert_close(x, exact + adds * exact_addend)
    assert_close(got, reference.norm(x.float().cpu(), weight, bias, 1e-5))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations(card, dtype, reference, activation, gated):
    x, exact = noise(card, dtype, 3, 2 * 1033)
    x[0, :2] = exact[0, :2] = torch.tensor([-256.0, 256.0])
    expected = reference.linear(exact, Dense(torch.eye(2 * 1033), None, gated), activation)
    assert_close(rowwise.activate(x, activation, gated), expected)


def test_embedding(card, dtype):
    table, exact = noise(card, dtype, 5, 1030)
    tokens = np.zeros((6, 4), np.int32)
    tokens[:, 0] = [9, 10, 14, 15, stand_in(1), stand_in(0)]
    got = rowwise.embed(table, 10, card.upload(tokens), card.upload(np.array([NOT_FINITE, 12])))
    assert_close(got, exact[[0, 0, 4, 0, 2, 0]] * torch.tensor([0, 1, 1, 0, 1, 0])[:, None])
