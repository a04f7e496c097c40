"""What a layout would give, worked out from the model's shape, and which layout is best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from yoke.cluster.capacity import foresee, size_cache
from yoke.cluster.plan import Device, make_plan
from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.model_config import ModelConfig
from yoke.protocol import Allocate
from yoke.shard import Plan

_ENOUGH = 0.7  # of the roomiest layout's cache


@dataclass(frozen=True)
class Forecast:
    config: EngineConfig
    plan: Plan
    sizes: Allocate | None
    obstacle: StartError | None  # why it would not start, if there are no sizes

    @property
    def tokens(self) -> int:
        return self.sizes.blocks * self.config.block_size if self.sizes else 0


def forecast(config: EngineConfig, model: ModelConfig, devices: Sequence[Device]) -> Forecast:
    plan = make_plan(model, devices, config.pipeline_parallel_size, config.shares)
    try:
        return Forecast(config, plan, size_cache(config, model, foresee(config, model, plan, devices)), None)
    except StartError as error:
        return Forecast(config, plan, None, error)


def all_layouts(config: EngineConfig, model: ModelConfig, devices: Sequence[Device]) -> list[Forecast]:
    """Each way to use all the devices, from the fewest stages up."""
    count = len(devices)
    layouts = (
        replace(
            config, tensor_parallel_size=count // stages, pipeline_parallel_size=stages, tensor_split=None
        )
        for stages in range(1, min(count, model.layers) + 1)
        if count % stages == 0
    )
    return [forecast(layout, model, devices) for layout in layouts]


def recommend(layouts: Sequence[Forecast]) -> Forecast | None:
    """Only tensor parallelism speeds up a request, so take the fewest stages that leave enough cache."""
    most = max(layout.tokens for layout in layouts)
    return next(layout for layout in layouts if layout.tokens >= _ENOUGH * most) if most else None
