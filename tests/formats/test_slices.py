"""Any slice of any container, alone or fused, is the right weight in a form that kernels can take."""

import random
from types import SimpleNamespace

import pytest
import torch
from quantizers import (
    awq,
    compressed_config,
    config_group,
    fp8,
    gptq,
    gptq_config,
    packed,
    packed_group,
    write,
)

from yoke.backends.weights import GROUP_STEP, Quantized, dense
from yoke.errors import StartError
from yoke.layers.checkpoint import Checkpoint, DummyCheckpoint
from yoke.layers.formats import joining
from yoke.layers.formats.stored import CODES
from yoke.layers.linear import Axis, Projection, read_alike, read_weight
from yoke.quantization import read_quantization
from yoke.shard import Span

OUTPUTS, INPUTS = 43, 331
FP8_GROUP = config_group(["b.k"], "float-quantized", type="float", strategy="tensor")
# A config, the quantizers of b.q and b.k, and the kind of the two fused.
CASES = {
    "awq": ({"quant_method": "awq", "group_size": 64}, awq(64), awq(64), "int4"),
    "awq-row": ({"quant_method": "awq", "group_size": -1}, awq(-1), awq(-1), "int4"),
    "gptq-row": (gptq_config(8, -1), gptq(8, -1), gptq(8, -1), "int8"),
    "act-order": (gptq_config(4, 128, True), gptq(4, 128, True), gptq(4, 128, True), "int4"),
    "odd-groups": (gptq_config(4, 40), gptq(4, 40), gptq(4, 40), "int4"),
    "fp8-tensor": ({"quant_method": "fp8"}, fp8(), fp8(suffix="weight_scale"), "fp8"),
    "fp8-block": ({"quant_method": "fp8", "weight_block_size": [16, 128]}, *[fp8((16, 128))] * 2, "fp8"),
    "two-widths": (
        compressed_config(packed_group(["Linear"], 4, 128), packed_group(["re:.*k$"], 8, 32)),
        *(packed(4, 128), packed(8, 32), "int8"),
    ),
    "two-orders": (
        gptq_config(4, 128, dynamic={r"+:b\.k": {"desc_act": True}}),
        *(gptq(4, 128), gptq(4, 128, True), "int4"),
    ),
    "int-and-fp8": (
        compressed_config(packed_group(["Linear"], 4, 32), FP8_GROUP),
        *(packed(4, 32), fp8(suffix="weight_scale"), None),
    ),
    "one-left-plain": (gptq_config(4, 32), gptq(4, 32), lambda _, weight: ({"weight": weight}, weight), None),
}


def quantized(quantizers, shape=(OUTPUTS, INPUTS)):
    """Each module's tensors, and the weights that they stand for."""
    torch.manual_seed(0)
    made = {name: quantize(name, torch.randn(shape)) for name, quantize in quantizers.items()}
    return {name: made[name][0] for name in made}, {name: made[name][1] for name in made}


def read(context, names, rows=None, columns=None, shape=(OUTPUTS, INPUTS)):
    outputs, inputs = (
        Axis(size, Span(0, size) if span is None else span)
        for size, span in zip(shape, (rows, columns), strict=True)
    )
    weight = read_weight(context, inputs, [(Projection(name), outputs) for name in names])[0]
    if isinstance(weight, Quantized):
        check_form(weight, len(inputs.held))
    return weight


def check_form(weight, inputs):
    outputs, columns = weight.codes.shape
    assert weight.codes.dtype == CODES[weight.kind] and weight.group % GROUP_STEP == 0
    for grid in [weight.scales] + [weight.zeros] * (weight.zeros is not None):
        assert grid.shape == (outputs, -(-columns // weight.group)) and grid.dtype == torch.float32
    assert weight.kind != "int4" or (weight.codes < 16).all()
    order = list(range(columns)) if weight.order is None else weight.order.tolist()
    assert len(order) == columns and sorted(each for each in order if each != -1) == list(range(inputs))


def spans(size, rng):
    edges = [Span(0, size), Span(0, 0), Span(size, size), Span(size - 1, size)]
    return rng.choice(edges) if rng.random() < 0.3 else Span(*sorted(rng.sample(range(size + 1), 2)))


@pytest.mark.parametrize("case", CASES)
def test_fused_slices(stored, monkeypatch, case):
    monkeypatch.setattr(joining, "_STAGED", 13 * INPUTS)
    config, first, second, kind = CASES[case]
    modules, exact = quantized({"b.q": first, "b.k": second})
    context, rng = stored(config, modules), random.Random(0)
    assert getattr(read(context, exact), "kind", None) == kind and not context.checkpoint.unread
    for _ in range(30):
        rows, columns = spans(OUTPUTS, rng), spans(INPUTS, rng)
        expected = torch.cat(
            [each[rows.start : rows.stop, columns.start : columns.stop] for each in exact.values()]
        )
        assert torch.equal(dense(read(context, exact, rows, columns)), expected)


@pytest.mark.parametrize(("kind", "error"), [("int8", 1 / 254), ("fp8", 1 / 16)])
def test_quantizing_at_load_is_close_and_the_same_on_any_plan(stored, kind, error):
    weight = torch.randn(OUTPUTS, INPUTS, generator=torch.Generator().manual_seed(0))
    weight[5], weight[6, :128] = 0, 1000 * weight[6, :128]
    context = stored(None, {"b": {"weight": weight}}, kind)
    whole = read(context, ["b"])
    largest = torch.cat([part.abs().amax(1, True).expand_as(part) for part in weight.split(128, 1)], 1)
    assert whole.kind == kind and ((dense(whole) - weight).abs() <= 1.001 * error * largest).all()
    assert torch.equal(dense(read(context, ["b"], Span(2, 9), Span(100, 300))), dense(whole)[2:9, 100:300])
    exact = [(Projection("b", exact=True), Axis.whole(OUTPUTS))]
    assert torch.equal(read_weight(context, Axis.whole(INPUTS), exact)[0], weight)


@pytest.mark.parametrize("case", ["awq", "act-order", "fp8-block", "two-widths"])
def test_dummy_weights_have_the_configs_format_on_any_plan(tmp_path, case):
    quantization = read_quantization({"quantization_config": CASES[case][0]}, tmp_path, None)
    context = SimpleNamespace(config=SimpleNamespace(quantization=quantization), checkpoint=DummyCheckpoint())
    whole = read(context, ["b.q", "b.k"])
    assert whole.kind == CASES[case][3] and 0.8 < dense(whole).std() * INPUTS**0.5 < 1.3
    assert torch.equal(dense(read(context, ["b.q"], Span(2, 9), Span(100, 300))), dense(whole)[2:9, 100:300])


def test_aligned_cuts_need_no_padding_and_act_order_needs_little(stored):
    shape = (8, 8192)
    modules, _ = quantized({"a": gptq(4, 128), "b": gptq(4, 128, True)}, shape)
    context = stored(gptq_config(4, 128), modules)
    aligned = read(context, ["a"], columns=Span(128, 4096), shape=shape)
    assert (aligned.group, aligned.order) == (128, None)
    assert read(context, ["b"], shape=shape).codes.shape == shape
    halved = read(context, ["b"], columns=Span(0, 4096), shape=shape)
    assert halved.group % 32 == 0 and halved.codes.shape[1] <= 1.5 * 4096


@pytest.mark.parametrize(
    ("other", "options", "kind"),
    [
        (gptq(4, 32, True), {}, "int4"),
        (gptq(8, 32), {"bits": 8}, "int8"),
        (gptq(4, 64), {"group_size": 64}, None),
    ],
)
def test_experts_that_differ_come_in_one_form(stored, other, options, kind):
    modules, exact = quantized({"e0": gptq(4, 32), "e1": other})
    context = stored(gptq_config(4, 32, dynamic={"e1": options}), modules)
    parts = [[(Projection(name), Axis.whole(OUTPUTS))] for name in exact]
    weights = list(read_alike(context, Axis.whole(INPUTS), parts))
    assert all(map(torch.equal, map(dense, weights), exact.values()))
    assert {getattr(each, "kind", None) for each in weights} == {kind}
    assert not kind or len({(each.group, each.codes.shape, each.order is None) for each in weights}) == 1


def test_experts_stacked_in_one_fp8_tensor(stored):
    modules, exact = quantized({"e0": fp8((16, 128)), "e1": fp8((16, 128))})
    stacks = {
        f"up{suffix}": torch.stack([modules[name][f"weight{suffix}"] for name in modules])
        for suffix in ("", "_scale_inv")
    }
    context = stored(CASES["fp8-block"][0], {"experts": stacks})
    parts = [(Projection("experts.up", slab=(1, 2)), Axis.whole(OUTPUTS))]
    assert torch.equal(dense(read_weight(context, Axis.whole(INPUTS), parts)[0]), exact["e1"])


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("g_idx", lambda groups: groups + 1, "b.g_idx has values from 1 to 3, but the groups are 0 to 2"),
        ("g_idx", lambda groups: groups - 1, "b.g_idx has values from -1 to 1"),
        ("g_idx", lambda groups: groups[1:], r"b.g_idx has the shape \[330\]"),
        ("g_idx", None, "lacks the tensor b.g_idx"),
        ("qzeros", None, "lacks the tensor b.qzeros"),
        (
            "scales",
            lambda scales: scales[:2],
            r"b.scales has the shape \[2, 43\], but config.json implies \[3, 43\]",
        ),
        ("qweight", lambda words: words.float(), "b.qweight is stored as torch.float32"),
        ("bias", lambda _: torch.ones(OUTPUTS), "b has a bias, but config.json implies none"),
    ],
)
def test_damaged_tensors_are_named(stored, suffix, damage, message):
    tensors = quantized({"b": gptq(4, 128, True)})[0]["b"]
    old = tensors.pop(suffix, None)
    context = stored(gptq_config(4, 128, True), {"b": tensors | ({suffix: damage(old)} if damage else {})})
    with pytest.raises(StartError, match=message):
        read(context, ["b"])


@pytest.mark.parametrize("wanted", [None, "int8"])
def test_codes_without_a_config_are_refused(stored, wanted):
    with pytest.raises(StartError, match="b is quantized, but no quantization_config"):
        read(stored(None, quantized({"b": fp8()})[0], wanted), ["b"])


def test_a_file_whose_tensors_are_not_aligned(tmp_path):
    write(tmp_path, {"x": torch.arange(3.0)})
    path = tmp_path / "model.safetensors"
    content = path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :])
    assert Checkpoint(tmp_path).read("x", (3,)).tolist() == [0, 1, 2]
