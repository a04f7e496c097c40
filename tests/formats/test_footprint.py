"""The plan of quantized, sparse and seeing models."""

import itertools
import random
from unittest.mock import MagicMock

import msgspec
import pytest
import torch
from checkpoints import llama
from quantizers import gptq_config
from transformers import Qwen3MoeConfig

from yoke.backends.weights import Quantized
from yoke.cluster.footprint import weight_bytes
from yoke.cluster.forecast import all_layouts, recommend
from yoke.cluster.plan import Device, make_plan
from yoke.config import EngineConfig
from yoke.hub import SHAPES
from yoke.model_config import read_model_config
from yoke.protocol import Load
from yoke.shard import Place, Plan, Span
from yoke.worker.service import load_decoder

GIB = 2**30


def cards(*sizes):
    return [Device(0, size * GIB, index, size * GIB) for index, size in enumerate(sizes)]


def shape(folder, **settings):
    config = EngineConfig(load_format="dummy", **settings)
    return config, read_model_config(folder, config)


@pytest.mark.parametrize(("quantization", "memory"), [(None, 96), ("awq", 32)])
@pytest.mark.parametrize("name", ["Qwen2-7B", "Qwen2-VL-7B", "Qwen2.5-32B", "Qwen2-VL-72B", "Qwen3-30B-A3B"])
def test_big_models_on_two_to_eight_devices(name, quantization, memory):
    config, model = shape(SHAPES[name], quantization=quantization)
    sizes = {"heads": model.heads, "mlp": model.mlp_width, "experts": model.moe.experts if model.moe else 0}
    for count in range(2, 9):
        layouts = all_layouts(config, model, cards(*[memory] * count))
        assert recommend(layouts) and all(layout.tokens >= 32768 for layout in layouts)
        for plan in (layout.plan for layout in layouts):
            assert not quantization or all(shard.mlp.start % 128 == 0 for shard in plan.shards)
            for stage, (field, size) in itertools.product(plan.stages, sizes.items()):
                spans = [getattr(plan.shards[rank], field) for rank in stage]
                assert [span.start for span in spans] + [size] == [0] + [span.stop for span in spans]


@pytest.mark.parametrize(
    ("name", "billions"), [("Qwen2-VL-7B", 8.29), ("Qwen2-VL-72B", 73.4), ("Qwen3-30B-A3B", 30.5)]
)
def test_the_weights_add_up_to_the_published_counts(name, billions):
    config, model = shape(SHAPES[name])
    assert weight_bytes(config, model, make_plan(model, cards(1), 1), 0) / 2e9 == pytest.approx(
        billions, rel=2e-3
    )


def test_only_the_first_rank_holds_the_vision_encoder():
    config, model = shape(SHAPES["Qwen2-VL-7B"])
    first, second = (weight_bytes(config, model, make_plan(model, cards(24, 24), 1), rank) for rank in (0, 1))
    assert first - second == 2 * model.vision.parameters


@pytest.mark.parametrize("seed", range(5))
def test_stages_are_balanced_when_layers_differ(seed):
    rng = random.Random(seed)
    overrides = {"num_hidden_layers": 9, "mlp_only_layers": rng.sample(range(9), 5)}
    config, model = shape(SHAPES["Qwen3-30B-A3B"], hf_overrides=overrides)
    devices = cards(*rng.choices([12, 24], k=3))
    plan = make_plan(model, devices, 3)

    def fullest(*edges):
        layers = itertools.starmap(Span, itertools.pairwise([0, *edges, 9]))
        shards = [msgspec.structs.replace(plan.shards[0], layers=span) for span in layers]
        other = Plan(shards, plan.nodes, plan.cards, plan.stages)
        return max(weight_bytes(config, model, other, rank) / devices[rank].memory for rank in range(3))

    best = min(itertools.starmap(fullest, itertools.combinations(range(1, 9), 2)))
    assert fullest(plan.shards[1].layers.start, plan.shards[2].layers.start) == best


def packed_bytes(weight):
    """On a card."""
    if not isinstance(weight, Quantized):
        return 2 * weight.numel()
    return weight.codes.nbytes / (1 + (weight.kind == "int4")) + 4 * weight.scales.numel()


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 0),
        ({"quantization": "int8"}, 0),
        ({"quantization": "awq"}, 0),
        ({"hf_overrides": {"quantization_config": {"quant_method": "fp8", "ignored_layers": ["o_proj"]}}}, 0),
        ({"hf_overrides": {"quantization_config": gptq_config(4, 128, True, lm_head=True)}}, 0.05),
    ],
)
def test_the_forecast_is_what_the_back_end_is_given(tmp_path, settings, tolerance):
    experts = {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "mlp_only_layers": [1],
    }
    llama(256, 6, 2, 128, 1152, Qwen3MoeConfig, **experts).save_pretrained(tmp_path)
    config, model = shape(tmp_path, **settings)
    plan = make_plan(model, cards(24, 24, 24), 1)
    for rank in range(3):
        backend = MagicMock(kv_bytes=2, dtype=torch.float32)
        load_decoder(Load(config, model, plan), Place(plan, rank), tmp_path, backend, lambda: None)
        weights = [call.args[0] for call in backend.matrix.call_args_list]
        weights += itertools.chain(*backend.experts.call_args.args[1])
        given = sum(map(packed_bytes, weights))
        assert weight_bytes(config, model, plan, rank) == pytest.approx(given, rel=tolerance)
