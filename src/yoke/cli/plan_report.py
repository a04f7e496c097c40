"""What `yoke plan` prints."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Table

from yoke import resources
from yoke.cluster.capacity import size_text, wanted_context
from yoke.cluster.devices import spread
from yoke.cluster.footprint import token_bytes, weight_bytes
from yoke.cluster.forecast import Forecast, all_layouts, forecast, recommend
from yoke.cluster.host import LocalHost
from yoke.cluster.plan import Device
from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.hub import locate
from yoke.model_config import ModelConfig, read_model_config

# Fields of a shard, and their titles.
_SPANS = {
    "layers": "Layers",
    "heads": "Heads",
    "kv_heads": "KV heads",
    "mlp": "MLP",
    "experts": "Experts",
    "vocab": "Vocabulary",
}


def show_plan(config: EngineConfig, memory: list[int] | None, chosen: bool) -> None:
    """The layout of `config` if one was `chosen`, and else the recommended one."""
    config = replace(config, load_format="dummy")  # no weights are read, so any format can be planned
    folder = locate(config, weights=False)
    model = read_model_config(folder, config)
    wanted_context(config, model)
    if memory is None:
        offer = LocalHost(config, folder).offer
        # Without GPUs, a worker for each NUMA node keeps every thread near its weights.
        natural = len(offer.cards) or len({core.numa_node for core in resources.cores()})
        devices = spread(config.devices if chosen else offer.devices or natural, {0: offer})
    elif chosen and config.devices != len(memory):
        raise StartError(f"-tp times -pp is {config.devices}, but --devices lists {len(memory)}.")
    else:
        devices = [Device(0, size, index, size) for index, size in enumerate(memory)]

    layouts = all_layouts(config, model, devices)
    best = recommend(layouts)
    shown = forecast(config, model, devices) if chosen else best or layouts[0]
    console = Console(markup=False, highlight=False, soft_wrap=True, width=200)
    console.print(f"{config.model}: {', '.join(_features(model))}")
    console.print(_table(model, shown, devices))
    for layout in [shown, *(layout for layout in layouts if layout.plan != shown.plan)]:
        console.print(f"{'Shown:' if layout is shown else 'Or:':7}{_flags(layout)}: {_outcome(layout)}")
    if best:
        console.print(f"Recommended: {_flags(best)}")
    if shown.obstacle:
        raise StartError(f"{_flags(shown)} would not start. {shown.obstacle}", shown.obstacle.cause)


def _features(model: ModelConfig) -> Iterator[str]:
    yield f"{model.layers} layers, {model.heads} heads on {model.kv_heads} KV heads"
    if _has_mlp(model):
        yield f"MLP {model.mlp_width}"
    if model.moe:
        yield f"{model.moe.experts} experts of {model.moe.width}"
    yield f"vocabulary {model.vocab_size}"
    if model.vision:
        yield "a vision encoder on rank 0"
    if model.quantization:
        yield f"quantized by {model.quantization.method}"


def _has_mlp(model: ModelConfig) -> bool:
    return not model.moe or len(model.moe.layers) < model.layers


def _table(model: ModelConfig, layout: Forecast, devices: Sequence[Device]) -> Table:
    absent = {"mlp": not _has_mlp(model), "experts": not model.moe}
    spans = {field: title for field, title in _SPANS.items() if not absent.get(field)}
    table = Table("Rank", "Stage", "Free", *spans.values(), "Weights", "KV cache", box=box.SIMPLE_HEAD)
    for stage, ranks in enumerate(layout.plan.stages):
        for rank in ranks:
            shard = layout.plan.shards[rank]
            table.add_row(
                str(rank),
                str(stage),
                size_text(devices[rank].memory),
                *(str(getattr(shard, field)) for field in spans),
                size_text(weight_bytes(layout.config, model, layout.plan, rank)),
                size_text(token_bytes(layout.config, model, shard) * layout.tokens),
            )
    return table


def _flags(layout: Forecast) -> str:
    return f"-tp {layout.config.tensor_parallel_size} -pp {layout.config.pipeline_parallel_size}"


def _outcome(layout: Forecast) -> str:
    if layout.sizes is None:
        return "does not fit"
    return f"KV capacity of {layout.tokens:,} tokens, context of {layout.sizes.max_model_len:,}"
