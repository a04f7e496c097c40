"""Which form of the kernels suits this processor."""

import os
from dataclasses import dataclass

import llvmlite.binding
import numba

from yoke.errors import StartError


@dataclass(frozen=True)
class Isa:
    name: str
    needs: tuple[str, ...]  # LLVM's names for the processor's features
    strips: int  # vectors of 16 columns that the registers hold for each of a tile's six rows
    lookahead: int  # bytes that a lone tile prefetches ahead of the weights that it reads
    bf16_dot: bool = False  # activations are bfloat16, multiplied in pairs
    fixed_point: bool = False  # linear layers multiply pairs of scaled 16-bit integers


# The best comes first. Without either option, weights are widened to float32 as they are read.
ISAS = (
    Isa("avx512bf16", ("avx512bf16",), strips=4, lookahead=4096, bf16_dot=True),
    Isa("avx512", ("avx512f",), strips=4, lookahead=4096),
    Isa("avx2", ("avx2", "fma"), strips=1, lookahead=256, fixed_point=True),
    Isa("portable", (), strips=1, lookahead=256),
)


def _features() -> frozenset[str]:
    """What Numba compiles for: this processor, unless NUMBA_CPU_FEATURES says otherwise."""
    features = numba.config.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


def _choose() -> Isa:
    """YOKE_CPU_ISA forces a form. Any form runs anywhere, slowly, so one machine can test them all."""
    forced = os.environ.get("YOKE_CPU_ISA")
    for isa in ISAS:
        if isa.name == forced if forced else FEATURES.issuperset(isa.needs):
            return isa
    raise StartError(f"YOKE_CPU_ISA must be one of {', '.join(isa.name for isa in ISAS)}, not {forced!r}.")


FEATURES = _features()
ISA = _choose()
