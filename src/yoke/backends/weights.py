"""The few forms in which a back end is given a weight, whatever the checkpoint's container."""

from dataclasses import dataclass

import torch
from torch import Tensor

from yoke.quantization import GROUP_STEP, Kind

__all__ = ["GROUP_STEP", "Kind", "Quantized", "Weight", "dense"]


@dataclass(frozen=True)
class Quantized:
    """weight[o, order[i]] = (codes[o, i] - zeros[o, i // group]) * scales[o, i // group]

    Only weights are quantized: activations keep their precision.
    """

    kind: Kind
    codes: Tensor  # [outputs, columns]: int8, uint8 from 0 to 15, or float8_e4m3fn
    scales: Tensor  # [outputs, ceil(columns / group)], float32
    group: int  # a multiple of GROUP_STEP; the last may be short, and one group may cover the whole row
    zeros: Tensor | None = None  # like `scales`, in whole numbers; never with fp8
    # [columns], int64: the input that each column multiplies, or -1 for padding, which multiplies zero.
    # Each input occurs once. None is the inputs in their order.
    order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        outputs, columns = self.codes.shape
        return outputs, columns if self.order is None else int((self.order >= 0).sum())


Weight = Tensor | Quantized


def dense(weight: Weight) -> Tensor:
    """[outputs, inputs]. A quantized weight comes in float32."""
    if isinstance(weight, Tensor):
        return weight
    groups = torch.arange(weight.codes.shape[1]) // weight.group
    values = weight.codes.float() - (0 if weight.zeros is None else weight.zeros[:, groups])
    values *= weight.scales[:, groups]
    return (
        values if weight.order is None else values[:, weight.order.argsort()[len(groups) - weight.shape[1] :]]
    )
