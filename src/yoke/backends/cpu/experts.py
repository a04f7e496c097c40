"""A mixture of experts: routing writes tables, and two grouped products read only the experts in them.

Each choice of an expert that this rank holds gets a slot. An expert's slots are consecutive rows.
"""

import math
from collections.abc import Iterable

import numpy as np

from yoke.backends.base import Routing
from yoke.backends.cpu import rowwise
from yoke.backends.cpu.arena import Arena
from yoke.backends.cpu.jit import Floats, Ints
from yoke.backends.cpu.matrix import Blocks, PackedMatrix
from yoke.backends.cpu.product import BLOCK, BLOCK_ROWS, STORE
from yoke.backends.cpu.simd import ACTIVATION, LANES, load, splat, store
from yoke.backends.cpu.tape import Buffer, Jobs, Kernel, Tape
from yoke.backends.cpu.team import Team
from yoke.backends.weights import Weight


class PackedExperts:
    def __init__(
        self, routing: Routing, weights: Iterable[tuple[Weight, Weight]], arena: Arena, team: Team
    ) -> None:
        self._routing = routing
        for index, (up, down) in zip(range(len(routing.held)), weights, strict=True):
            if index:
                self._up.put(index, up)
                self._down.put(index, down)
            else:
                self._up: PackedMatrix = PackedMatrix(up, None, 2, arena, team, len(routing.held))
                self._down: PackedMatrix = PackedMatrix(down, None, 1, arena, team, len(routing.held))

    def mix(self, tape: Tape, x: Buffer, logits: Buffer, ending: int, y: Buffer, *, add: bool) -> None:
        """y (+)= this rank's part of each token's weighted sum, in the order of its choices."""
        routing, most = self._routing, len(x.array) * self._routing.chosen
        assert logits.width == routing.experts >= routing.chosen
        slots, weights = np.zeros(most, np.int64), np.zeros(most, np.float32)
        choices = {"chosen": routing.chosen, "slots": slots}
        tape.call(
            _choose,
            Jobs(x.count),
            **choices,
            weights=weights,
            logits=logits.array,
            stride=logits.stride,
            experts=routing.experts,
            renormalize=routing.renormalize,
        )
        table = np.zeros((most // BLOCK_ROWS + len(routing.held), BLOCK), np.int64)
        blocks = Blocks(table, np.zeros(1, np.int64), np.zeros(most, np.int64))
        sources, outputs = (
            np.zeros(most, np.int64),
            tape.buffer(most, y.width, np.float32, np.zeros(1, np.int64)),
        )
        tape.call(
            _seat,
            Jobs(),
            **choices,
            count=x.count,
            first_held=routing.held.start,
            held=len(routing.held),
            next_slots=np.zeros(len(routing.held), np.int64),
            blocks=blocks.table,
            block_count=blocks.count,
            matrices=blocks.matrices,
            sources=sources,
            slot_count=outputs.count,
        )
        if routing.held:
            inputs, hidden = (tape.like(outputs, width, ACTIVATION) for width in (x.width, self._up.outputs))
            rowwise.gather(tape, x.array, sources, inputs)
            self._up.multiply(tape, inputs, hidden, ending, blocks)
            self._down.multiply(tape, hidden, outputs, STORE, blocks)
        tape.call(
            _blend,
            Jobs(x.count),
            **choices,
            weights=weights,
            outputs=outputs.array,
            add=add,
            y=y.array,
            stride=y.stride,
        )


@Kernel
def _choose(
    job: int,
    scratch: Floats,
    chosen: int,
    slots: Ints,  # gets the experts' numbers, which are valid even if the logits are not
    weights: Floats,
    logits: Floats,
    stride: int,
    experts: int,
    renormalize: int,
) -> None:
    row, peak, mass = logits + job * stride, -math.inf, 0.0
    for choice in range(job * chosen, (job + 1) * chosen):
        best = 0
        for expert in range(1, experts):
            if row[expert] > row[best]:
                best = expert
        peak = max(peak, row[best])
        slots[choice], weights[choice] = best, math.exp(row[best] - peak)
        row[best] = -math.inf
        mass += weights[choice]
    for expert in range(0 if renormalize else experts):
        mass += math.exp(row[expert] - peak)
    for choice in range(job * chosen, (job + 1) * chosen):
        weights[choice] /= mass


@Kernel
def _seat(
    job: int,
    scratch: Floats,
    chosen: int,
    slots: Ints,  # experts become slots, or -1 where another rank holds them
    count: Ints,
    first_held: int,
    held: int,
    next_slots: Ints,
    blocks: Ints,
    block_count: Ints,
    matrices: Ints,
    sources: Ints,  # the token in each slot
    slot_count: Ints,
) -> None:
    for expert in range(held):
        next_slots[expert] = 0
    for choice in range(count[0] * chosen):
        if 0 <= slots[choice] - first_held < held:
            next_slots[slots[choice] - first_held] += 1
    block_count[0] = slot_count[0] = 0
    for expert in range(held):
        first, rows = slot_count[0], next_slots[expert]
        next_slots[expert], slot_count[0] = first, first + rows
        for top in range(0, rows, BLOCK_ROWS):
            block = blocks + block_count[0] * BLOCK
            block[0], block[1], block[2] = expert, first + top, min(BLOCK_ROWS, rows - top)
            block_count[0] += 1
    for choice in range(count[0] * chosen):
        expert, slots[choice] = slots[choice] - first_held, -1
        if 0 <= expert < held:
            slot = slots[choice] = next_slots[expert]
            next_slots[expert], matrices[slot], sources[slot] = slot + 1, expert, choice // chosen


@Kernel
def _blend(
    job: int,
    scratch: Floats,
    chosen: int,
    slots: Ints,
    weights: Floats,
    outputs: Floats,
    add: int,
    y: Floats,
    stride: int,
) -> None:
    for i in range(0, stride, LANES):
        v = load(y + (job * stride + i)) if add else splat(0)
        for choice in range(job * chosen, (job + 1) * chosen):
            if slots[choice] >= 0:
                v += splat(weights[choice]) * load(outputs + (slots[choice] * stride + i))
        store(y + (job * stride + i), v)
