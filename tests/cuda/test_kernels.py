"""Each operation against the reference back end, on awkward shapes."""

import math
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from cuda_values import assert_close, noise, packed, random_weight

from yoke.backends.base import HeadNorms, Heads
from yoke.backends.batch import IMAGE, Batch, stand_in
from yoke.backends.cuda import rowwise
from yoke.backends.cuda.attention import Attention
from yoke.backends.cuda.inputs import TOKEN_FIELDS, Inputs
from yoke.backends.reference.backend import Dense
from yoke.backends.weights import dense
from yoke.layers.rope import rotation_table
from yoke.model_config import Rope
from yoke.protocol import NOT_FINITE, Admission, Chunk
from yoke.sampling import Sampler
from yoke.shard import Span
from yoke.worker.rows import RowTable

pytestmark = pytest.mark.triton


def heads(queries, group, size, **options):
    return Heads(
        Span(*queries), Span(queries[0] // group, math.ceil(queries[1] / group)), group, size, **options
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
    gains = torch.rand(2, heads.size) + 0.5
    norms = [HeadNorms(*each, 0.1) if rope == "normed" else None for each in (gains.to(card.device), gains)]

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
        batch.coordinates[:] = torch.randint(longest, batch.coordinates.shape).numpy()
        chunks = [msgspec.structs.replace(chunk, blocks=[]) for chunk in chunks]
        shape = inputs.fill(inputs.padded(len(step) + padding) if max(step) == 1 else None)
        qkv, exact = noise(card, dtype, shape.tokens, (len(heads.queries) + 2 * len(heads.kv)) * heads.size)
        got = attention(qkv, heads, cache, rope and rotation.to(card.device), norms[0], inputs.tables(shape))
        reference.capture(SimpleNamespace(forward=lambda: None), batch)
        reference.forward()
        expected = reference.attention(exact[: sum(step)], heads, exact_cache, rotation, norms[1])
        assert_close(got[: sum(step)], expected)
    written = cache.float().cpu().transpose(0, 1).reshape(exact_cache.shape)
    assert torch.equal(written.isnan(), exact_cache.isnan())


@pytest.mark.parametrize(
    ("heads", "block_size", "rope"),
    [
        (heads((0, 8), 4, 128), 64, True),
        (
            heads((5, 16), 7, 80, sections=(7, 20, 13)),
            48,
            "normed",
        ),  # part of a group, a whole one, and part of a third
        (heads((0, 1), 1, 256), 16, None),
        (heads((0, 19), 19, 16), 32, True),  # more heads to a group than a decode tile has rows
        (heads((0, 3), 3, 48, window=70, scale=0.05), 16, "normed"),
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
        Attention(card, layer)(qkv, layer, cache, None, None, inputs.tables(inputs.fill(None))),
        exact[:, 128:],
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


@pytest.mark.parametrize("kind", ["dense", "int4", "int8", "fp8"])
def test_embedding(card, dtype, kind):
    weight = random_weight(kind, 5, 1030, 48, zeros=kind == "int4", padding=26 if kind == "int8" else None)
    table = weight.to(card.device, getattr(torch, dtype)) if kind == "dense" else packed(card, dtype, weight)
    tokens = np.zeros((7, TOKEN_FIELDS.value), np.int32)
    tokens[:, 0] = [9, 10, 14, 15, stand_in(1), stand_in(0), IMAGE]
    got = rowwise.embed(table, 10, 30, card.upload(tokens), card.upload(np.array([NOT_FINITE, 12])))
    found = torch.tensor([0, 1, 1, 0, 1, 0, 0])[:, None]
    assert_close(got, 30 * dense(weight).float()[[0, 0, 4, 0, 2, 0, 0]] * found)
