"""Quantized matrices and experts, against the reference back end."""

import math
from dataclasses import replace

import pytest
import torch
from cuda_values import assert_close, noise, packed, random_weight

from yoke.backends.base import Routing
from yoke.backends.cuda import product
from yoke.backends.cuda.experts import Experts
from yoke.backends.cuda.inputs import TOKEN_FIELDS
from yoke.backends.weights import Quantized, dense
from yoke.shard import Span

pytestmark = pytest.mark.triton

FORMATS = {
    "int4": ("int4", 128, {"zeros": True}),
    "int4-group-48": ("int4", 48, {}),
    "int4-shuffled": ("int4", 32, {"zeros": True, "padding": 23}),
    "int8-channel": ("int8", 1024, {}),
    "int8-zeros": ("int8", 32, {"zeros": True}),
    "fp8-group-256": ("fp8", 256, {}),
}


@pytest.mark.parametrize(("kind", "group", "options"), FORMATS.values(), ids=FORMATS)
def test_products(card, dtype, kind, group, options):
    """Each tiling, whole and in splits, and the weights written out."""
    weight, (bias, exact_bias) = random_weight(kind, 70, 601, group, **options), noise(card, dtype, 70)
    matrix = packed(card, dtype, weight)
    for rows, processors, biased in (
        (3, 99, True),
        (1, 0, False),
        (17, 0, True),
        (65, 99, False),
        (257, 1, True),
    ):
        x, exact = noise(card, dtype, rows, 601)
        got = product.multiply(x, matrix, bias if biased else None, processors)
        assert_close(got, exact @ dense(weight).T + biased * exact_bias)


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_every_code_is_exact_in_every_plane(card, dtype, kind):
    codes = (torch.arange(256)[:, None] + 37 * torch.arange(128)).to(torch.uint8)
    if kind == "fp8":
        codes = (codes * (codes % 128 != 127)).view(torch.float8_e4m3fn)
    else:
        codes = codes % 16 if kind == "int4" else codes.view(torch.int8)
    weight = Quantized(kind, codes, torch.full((256, 1), 0.25), 128)
    identity = torch.eye(128, dtype=getattr(torch, dtype), device=card.device)
    got = product.multiply(identity, packed(card, dtype, weight), None, 1)
    assert torch.equal(got.float().cpu().T, dense(weight))


def test_a_matrix_of_more_rows_than_are_packed_at_once(card, dtype, monkeypatch):
    monkeypatch.setattr("yoke.backends.cuda.packing._PACKED_ROWS", 48)
    weight, (x, exact) = random_weight("int4", 130, 64, 32, zeros=True), noise(card, dtype, 2, 64)
    weight = replace(weight, codes=weight.codes.T.contiguous().T)  # as a transposed checkpoint gives them
    assert_close(product.multiply(x, packed(card, dtype, weight), None, 1), exact @ dense(weight).T)


def mix(card, dtype, reference, routing, weights, logits, padding=2):
    """Rows of padding hold NaN. The reference's router passes `logits` on as they are."""
    x, exact = noise(card, dtype, len(logits) + padding, 90)
    exact[: len(logits), : routing.experts] = logits = logits.to(x.dtype).float()
    exact[len(logits) :] = math.nan
    x.copy_(exact)
    records = torch.zeros(len(x), TOKEN_FIELDS.value, dtype=torch.int32, device=card.device)
    records[len(logits) :, 2] = -1
    experts = Experts(routing, iter(weights), x.dtype, card.device)
    got = experts(x, x[:, : routing.experts].contiguous(), records, "silu")
    router, real = reference.matrix(torch.eye(routing.experts, 90)), exact[: len(logits)]
    expected = reference.add_experts(0 * real, real, router, reference.experts(routing, weights), "silu")
    return got, torch.cat([expected, torch.zeros(padding, 90)])


def some_experts(count, kind="dense", group=128, **options):
    return [
        tuple(random_weight(kind, *shape, group, **options) for shape in ((80, 90), (90, 40)))
        for _ in range(count)
    ]


def distinct_logits(tokens, experts):
    return torch.rand(tokens, experts).argsort() / experts


@pytest.mark.parametrize(
    ("routing", "tokens", "kind", "options"),
    [
        (Routing(7, Span(2, 5), 3, True), 19, "dense", {}),
        (Routing(3, Span(0, 3), 2, False), 70, "fp8", {}),  # in wide tiles
        (Routing(40, Span(3, 39), 2, True), 1, "int8", {}),
        (Routing(2, Span(0, 2), 2, True), 3, "int4", {"group": 32, "zeros": True, "padding": 6}),
        (Routing(7, Span(7, 7), 2, True), 2, "dense", {}),
    ],
    ids=["dense", "fp8", "int8", "int4-shuffled", "none-held"],
)
def test_experts(card, dtype, reference, routing, tokens, kind, options):
    weights = some_experts(len(routing.held), kind, **options)
    assert_close(*mix(card, dtype, reference, routing, weights, distinct_logits(tokens, routing.experts)))


def test_one_expert_may_take_every_token_and_the_others_are_not_used(card, dtype, reference):
    weights = some_experts(9)
    for up, down in weights[:4] + weights[5:]:
        up.fill_(math.nan), down.fill_(math.nan)
    logits = torch.zeros(35, 9).index_fill_(1, torch.tensor(4), 1)
    assert_close(*mix(card, dtype, reference, Routing(9, Span(0, 9), 1, False), weights, logits))


def test_a_token_with_no_finite_logits_harms_no_other(card, dtype, reference):
    logits = distinct_logits(4, 3)
    logits[1], logits[2, 1] = math.nan, math.inf
    got, expected = mix(card, dtype, reference, Routing(3, Span(0, 3), 2, True), some_experts(3), logits)
    assert got[1:3].isnan().all()
    assert_close(got[[0, 3]], expected[[0, 3]])
