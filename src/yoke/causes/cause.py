"""What an entry of the table holds.

A sign is written as phrases, the words that a log would show. Spaces, line breaks and quotes do not count,
and neither does case, unless the phrase is a single word. Three marks stand for what varies:

    {this|that}   either wording
    #             a number
    ...           a short stretch of any text
"""

from dataclasses import dataclass
from enum import IntEnum

END = "[end of log]"  # the reader adds this, so that a phrase can say where a hung process fell silent


class Weight(IntEnum):
    """The heaviest sign in a log names the cause. Among equals the first does, as the rest follow from it."""

    HINT = 1  # all there is to go on when nothing else is said
    LIKELY = 2  # an error that another fault can also bring about
    SURE = 3  # an error that has this one meaning
    STATED = 4  # Yoke's own verdict


@dataclass(frozen=True)
class Sign:
    """Any of `phrases`, in a log that also has any of `given` and none of `unless`."""

    weight: Weight
    phrases: tuple[str, ...]
    given: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Cause:
    id: str
    signs: tuple[Sign, ...]
    explanation: str
    remedy: str
    untested: bool = False  # the remedy has never run on the hardware that it is for
    symptom: bool = False  # even when Yoke states it, an earlier error in the log says more


def sure(*phrases: str, given: tuple[str, ...] = (), unless: tuple[str, ...] = ()) -> Sign:
    return Sign(Weight.SURE, phrases, given, unless)


def likely(*phrases: str, given: tuple[str, ...] = (), unless: tuple[str, ...] = ()) -> Sign:
    return Sign(Weight.LIKELY, phrases, given, unless)


def hint(*phrases: str, given: tuple[str, ...] = (), unless: tuple[str, ...] = ()) -> Sign:
    return Sign(Weight.HINT, phrases, given, unless)
