"""What the plan and the loader know of quantization, whoever made the checkpoint."""

from typing import Literal

import msgspec

from yoke.quantization.patterns import matches

Kind = Literal["int8", "int4", "fp8"]
# How the tensors of a projection are named and packed. "plain" is quantized as it loads.
Container = Literal["awq", "gptq", "gptq_v2", "packed", "bytes", "plain"]

GROUP_STEP = 16  # the size of a group that a back end is given is a multiple of it
PADDED_STEP = 32  # and of this, where the loader is free to choose: the CPU holds others in whole bytes


class Scheme(msgspec.Struct, frozen=True):
    container: Container
    kind: Kind
    group: int | None = None  # inputs that share a scale; None is all of them
    block_rows: int = 1  # outputs that share it
    symmetric: bool = True
    act_order: bool = False  # the inputs of a group are scattered


class Quantization(msgspec.Struct, frozen=True):
    """Patterns are regular expressions, matched at the start of a module's name."""

    method: str
    linear: Scheme | None
    table: Scheme | None = None  # of the embedding
    rules: tuple[tuple[str, Scheme], ...] = ()  # the first that matches outranks the two above
    ignored: tuple[str, ...] = ()

    def schemes(self) -> list[Scheme]:
        return [scheme for scheme in (self.linear, self.table, *dict(self.rules).values()) if scheme]

    def expected(self, name: str, *, table: bool = False) -> Scheme | None:
        """By the config alone. Where there are tensors they decide, as libraries rename modules."""
        ignored = any(matches(pattern, name) for pattern in self.ignored)
        return None if ignored else self._targeted(name, table)

    def scheme(self, name: str, *, table: bool = False) -> Scheme | None:
        """Of a module whose tensors are quantized. If there is only one, its name does not matter."""
        schemes = set(self.schemes())
        return schemes.pop() if len(schemes) == 1 else self._targeted(name, table)

    def _targeted(self, name: str, table: bool) -> Scheme | None:
        default = self.table if table else self.linear
        return next((scheme for pattern, scheme in self.rules if matches(pattern, name)), default)
