"""The plan, over many shapes and devices."""

import random
from collections import Counter

import msgspec
import pytest
import torch

from yoke.backends.cpu.arena import Arena
from yoke.backends.cpu.packing import Panels
from yoke.backends.weights import Quantized
from yoke.cluster.capacity import Pool, foresee, size_cache
from yoke.cluster.devices import spread
from yoke.cluster.footprint import Footprint, weight_bytes
from yoke.cluster.host import Offer
from yoke.cluster.plan import ALIGNMENT, Device, make_plan
from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.model_config import ModelConfig, Rope
from yoke.quantization import Quantization, Scheme
from yoke.resources import Core, processors_for

GIB = 2**30


def shape(layers, width, heads, kv_heads, mlp, vocab, tied=False):
    sizes = (vocab, 32768, layers, width, heads, kv_heads, 128, mlp)
    return ModelConfig("llama", *sizes, 1e-6, "silu", True, tied, False, False, False, Rope(1e6, "default"))


QWEN2_7B = shape(28, 3584, 28, 4, 18944, 152064)


def cards(*sizes):
    return [Device(0, int(size * GIB), index, int(size * GIB)) for index, size in enumerate(sizes)]


@pytest.mark.parametrize("seed", range(300))
def test_everything_is_held_and_only_kv_heads_twice(seed):
    rng = random.Random(seed)
    kv_heads, group = rng.randint(1, 12), rng.randint(1, 8)
    sizes = (rng.randint(1, 40), rng.randint(1, 5000), kv_heads * group, kv_heads)
    model = shape(*sizes, rng.randint(1, 3000), rng.randint(1, 3000), rng.random() < 0.5)
    stages = rng.randint(1, min(5, model.layers))
    devices = cards(*(rng.choice([0.5, 12, 23.7, 24, 80]) for _ in range(stages + rng.randrange(12))))
    plan = make_plan(model, devices, stages)

    assert [rank for stage in plan.stages for rank in stage] == list(range(len(devices)))
    assert [layer for stage in plan.stages for layer in plan.shards[stage.start].layers] == [
        *range(model.layers)
    ]
    for stage in plan.stages:
        shards = [plan.shards[rank] for rank in stage]
        assert {shard.layers for shard in shards} == {shards[0].layers} and shards[0].layers
        for name, size in (("heads", model.heads), ("mlp", model.mlp_width), ("vocab", model.vocab_size)):
            assert [item for shard in shards for item in getattr(shard, name)] == list(range(size))
        for shard in shards:
            assert set(shard.kv_heads) == {head // group for head in shard.heads}
            assert all(span.start % ALIGNMENT == 0 for span in (shard.mlp, shard.vocab) if span)


@pytest.mark.parametrize("count", range(1, 13))
def test_near_equal_devices_get_equal_shards(count):
    plan = make_plan(QWEN2_7B, cards(*(24 - 0.1 * index for index in range(count))), 1)
    for name, unit in (("heads", 1), ("mlp", ALIGNMENT), ("vocab", ALIGNMENT)):
        sizes = [len(getattr(shard, name)) for shard in plan.shards]
        assert max(sizes) - min(sizes) <= unit


@pytest.mark.parametrize("stages", [1, 3])
def test_unequal_devices_are_filled_alike(stages):
    devices = cards(24, 24, 12)
    plan = make_plan(QWEN2_7B, devices, stages)
    fill = [weight_bytes(EngineConfig(), QWEN2_7B, plan, rank) / devices[rank].memory for rank in range(3)]
    assert max(fill) < 1.15 * min(fill)


def test_a_split_overrides_the_memory():
    plan = make_plan(QWEN2_7B, cards(12, 24), 1, [3, 1])
    assert [(len(shard.heads), len(shard.mlp)) for shard in plan.shards] == [(21, 14208), (7, 4736)]


def test_the_weights_add_up_to_the_published_count():
    plan = make_plan(QWEN2_7B, cards(80), 1)
    assert weight_bytes(EngineConfig(), QWEN2_7B, plan, 0) == pytest.approx(2 * 7_615_616_512, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "group", "symmetric"),
    [("int4", 64, True), ("int4", 48, False), ("int8", 64, True), ("int8", 64, False), ("fp8", 128, True)],
)
def test_the_forecast_is_what_the_cpu_keeps(kind, group, symmetric):
    codes = torch.zeros(1536, 1536, dtype=torch.uint8)
    scales = torch.ones(1536, 1536 // group)
    weight = Quantized(kind, codes, scales, group, None if symmetric and kind != "int4" else scales)
    quantization = Quantization("any", Scheme("packed", kind, group, symmetric=symmetric))
    model = msgspec.structs.replace(shape(1, 1536, 12, 12, 1536, 64), quantization=quantization)
    layer = Footprint(model, make_plan(model, [Device(0, GIB)], 1).shards[0]).layer(0)
    assert layer == pytest.approx(7 * Panels(weight, 1, 1, Arena()).nbytes, rel=1e-3)


def test_weights_that_do_not_fit_are_refused():
    with pytest.raises(StartError, match=r"rank 0 take 7\.1 GiB, but only 6\.0 GiB"):
        foresee(EngineConfig(), QWEN2_7B, make_plan(QWEN2_7B, cards(6, 6), 1), cards(6, 6))


def test_the_context_shrinks_to_fit_unless_it_was_named():
    pools = [Pool(GIB, [2**15, 2**15]), Pool(9 * GIB, [2**16]), Pool(0, [0])]
    sizes = size_cache(EngineConfig(gpu_memory_utilization=0.5), QWEN2_7B, pools)
    assert (sizes.blocks, sizes.max_model_len) == (128, 8192)
    with pytest.raises(StartError, match="--max-model-len is 20000, but the KV cache holds 14720"):
        size_cache(EngineConfig(max_model_len=20000), QWEN2_7B, pools)


def test_devices_are_spread_over_nodes_by_their_cores():
    offers = {0: Offer(GIB, 8, None), 1: Offer(GIB, 2, None), 2: Offer(GIB, 64, 1)}
    assert Counter(device.node for device in spread(8, offers)) == {0: 6, 1: 1, 2: 1}
    with pytest.raises(StartError, match="the nodes have 3"):
        spread(2, offers)


def test_workers_keep_to_the_numa_nodes_of_their_cores():
    cores = [Core(f"node{cpu // 2}", [cpu, cpu + 4]) for cpu in range(4)]
    first, second = [0, 4, 1, 5], [2, 6, 3, 7]
    assert [processors_for(worker, 2, cores) for worker in range(2)] == [first, second]
    assert [processors_for(worker, 3, cores) for worker in range(3)] == [first, first + second, second]
    assert [processors_for(worker, 8, cores) for worker in (0, 3, 4, 7)] == [first, first, second, second]
