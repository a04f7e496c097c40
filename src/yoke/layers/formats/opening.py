"""Chooses the container of a projection."""

import torch

from yoke.errors import StartError
from yoke.layers.checkpoint import DummyCheckpoint
from yoke.layers.formats.awq import Awq
from yoke.layers.formats.bytewise import Bytewise
from yoke.layers.formats.dummy import Dummy
from yoke.layers.formats.gptq import Gptq
from yoke.layers.formats.joining import Part
from yoke.layers.formats.packed import Packed
from yoke.layers.formats.rounded import Rounded
from yoke.layers.formats.stored import Source, Stored, cut
from yoke.quantization import Quantization

_CONTAINERS: dict[str, type[Stored]] = {
    "awq": Awq,
    "gptq": Gptq,
    "gptq_v2": Gptq,
    "packed": Packed,
    "bytes": Bytewise,
}


def open_part(source: Source, quantization: Quantization | None, *, table: bool, exact: bool) -> Part:
    stored = _open_stored(source, quantization, table, exact)
    if stored is None:
        return source.floats()[cut(source.held_outputs), cut(source.held_inputs)]
    return stored if source.held_inputs else torch.empty(len(source.held_outputs), 0)


def _open_stored(
    source: Source, quantization: Quantization | None, table: bool, exact: bool
) -> Stored | None:
    if source.checkpoint.quantized(source.name):
        scheme = quantization and quantization.scheme(source.name, table=table)
        if not scheme or scheme.container == "plain":
            raise StartError(
                f"{source.name} is quantized, but no quantization_config in config.json says how.",
                "model-unsupported",
            )
        return _CONTAINERS[scheme.container](source, scheme)
    scheme = quantization and quantization.expected(source.name, table=table)
    if not scheme or exact:
        return None
    if scheme.container == "plain":
        return Rounded(source, scheme)
    return Dummy(source, scheme) if isinstance(source.checkpoint, DummyCheckpoint) else None
