"""What every layer is built from."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from yoke.backends.base import Backend
from yoke.layers.checkpoint import Checkpoint
from yoke.model_config import ModelConfig
from yoke.shard import Shard

if TYPE_CHECKING:
    from yoke.layers.attention import Attention


@dataclass(frozen=True)
class Context:
    """Building a layer loads it: it reads its shard's slices and hands them to the back end."""

    config: ModelConfig
    shard: Shard
    checkpoint: Checkpoint
    backend: Backend
    rank: int = 0
    # The layers that have declared a cache. They get it once the free memory is known.
    cached: list["Attention"] = field(default_factory=list)
