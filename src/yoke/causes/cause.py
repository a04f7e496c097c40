"""What an entry of the table holds.

A sign is written as phrases, the words that a log would show. Spaces, line breaks and quotes do not count,
and neither does case, unless the phrase is a single word. Three marks stand for what varies:

    {this|that}   either wording
    #             a number
    ...           a short stretch of any text
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import partial

Phrases = tuple[str, ...]

END = "[end of log]"  # the reader adds this, so that a phrase can say where a hung process fell silent


class Weight(IntEnum):
    """The heaviest sign in a log names the cause. Among equals the first does, as the rest follow from it."""

    HINT = 1  # all there is to go on when nothing else is said
    LIKELY = 2  # an error that another fault can also bring about
    SURE = 3  # an error that has this one meaning
    STATED = 4  # Yoke's own verdict


@dataclass(frozen=True)
class Sign:
    weight: Weight
    phrases: Phrases  # any one of them shows the sign
    given: Phrases = ()  # the log must also have one of these
    unless: Phrases = ()  # and none of these
    until: Phrases = ()  # if one of these first shows after the sign, the run has got past it

    @property
    def all_phrases(self) -> Phrases:
        return (*self.phrases, *self.given, *self.unless, *self.until)


@dataclass(frozen=True, kw_only=True)
class Cause:
    id: str
    signs: tuple[Sign, ...]
    explanation: str
    remedy: str
    untested: bool = False  # the remedy has never run on the hardware that it is for
    symptom: bool = False  # even when Yoke states it, an earlier error in the log says more


def _sign(
    weight: Weight, *phrases: str, given: Phrases = (), unless: Phrases = (), until: Phrases = ()
) -> Sign:
    return Sign(weight, phrases, given, unless, until)


sure = partial(_sign, Weight.SURE)
likely = partial(_sign, Weight.LIKELY)
hint = partial(_sign, Weight.HINT)
