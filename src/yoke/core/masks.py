"""Gets a grammar's masks to the worker in time for its draws.

A step is sent before its masks exist, and often before the tokens that they follow are known. They are
computed while its forward pass runs, and sent after it. The worker does not wait long: a draw with no
mask is UNMASKED, and its request sits out until the mask is there.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from yoke.core.grammar import Grammar
from yoke.core.request import Request, Seat

RowMasks = dict[int, list[bytes]]


class _Debt(NamedTuple):
    step: int
    request: Request
    grammar: Grammar
    seat: Seat
    position: int  # of the chunk's first draw
    draft: Sequence[int]


class MaskLedger:
    """The masks that the steps in flight are owed."""

    def __init__(self, compute: Callable[[Grammar], None]) -> None:
        self._compute = compute
        self._debts: list[_Debt] = []

    def can_join(self, request: Request, grammar: Grammar, seat: Seat) -> bool:
        """Whether a step may count on this request's mask. One that is slow, or overdue, has to be ready."""
        if seat.steps:
            return not grammar.slow
        if grammar.slow:
            return self._prepare(request, grammar, ())
        return not grammar.busy

    def owe(self, step: int, request: Request, position: int, draft: Sequence[int]) -> None:
        assert request.grammar and request.seat
        self._debts.append(_Debt(step, request, request.grammar, request.seat, position, draft))

    def forget(self, step: float) -> None:
        """The steps up to this one are over."""
        self._debts = [debt for debt in self._debts if debt.step > step]

    def collect(self) -> dict[int, RowMasks]:
        """Start what can be computed, and return what is done, by step."""
        done: dict[int, RowMasks] = {}
        debts, self._debts = self._debts, []
        for debt in debts:
            if (masks := self._masks(debt)) is None:
                self._debts.append(debt)
            else:
                done.setdefault(debt.step, {})[debt.seat.row] = masks
        return done

    def _masks(self, debt: _Debt) -> list[bytes] | None:
        """None if they are yet to come. Empty if they never will, so that the worker does not wait."""
        _, request, grammar, seat, position, draft = debt
        if request.ended:
            return []
        if position > len(request.tokens):  # the step before has yet to bring its token, or failed to
            return [] if seat.unsure else None
        if not self._prepare(request, grammar, draft):
            return None
        return grammar.masks if grammar.draft == draft else grammar.masks[:1]

    def _prepare(self, request: Request, grammar: Grammar, draft: Sequence[int]) -> bool:
        """Whether the mask of the request's next token is ready. If not, it is on its way."""
        if grammar.busy:
            return False
        if grammar.is_ready(len(request.tokens)):
            return True
        grammar.order(request.tokens, draft)
        self._compute(grammar)
        return grammar.is_ready(len(request.tokens))
