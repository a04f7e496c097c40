"""Reads a log, and weighs the signs in it to name the root cause."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from yoke.causes import CAUSES, Cause
from yoke.causes.cause import Phrases, Sign, Weight
from yoke.doctor.logtext import Line, windows
from yoke.doctor.phrases import Haystack

_MOST_LINES = 4


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    lines: list[Line]  # those that show it, in the log's order


class _Sighting(NamedTuple):
    place: tuple[int, int]  # window and offset
    line: Line


class _Finding(NamedTuple):
    cause: Cause
    weight: Weight
    sightings: list[_Sighting]  # of the sign, then of what it is `given`


def diagnose(stream: BinaryIO) -> Diagnosis | None:
    """None for a healthy log, and for a failure that the table does not know. The stream is left open."""
    signs = [(cause, sign) for cause in CAUSES.values() for sign in (*_stated(cause), *cause.signs)]
    phrases = {phrase for _, sign in signs for phrase in sign.all_phrases}
    findings = list(_findings(signs, _sightings(stream, phrases)))
    if not findings:
        return None
    findings.sort(key=lambda finding: (-finding.weight, finding.sightings[0].place))
    cause = findings[0].cause
    shown = dict.fromkeys(
        sighting.line for finding in findings if finding.cause is cause for sighting in finding.sightings
    )
    return Diagnosis(cause, sorted(list(shown)[:_MOST_LINES]))


def root_cause(message: str) -> str | None:
    """The id of the cause that a library's error shows, unless it shows only a symptom."""
    found = diagnose(io.BytesIO(message.encode()))
    return found.cause.id if found and not found.cause.symptom else None


def _stated(cause: Cause) -> tuple[Sign, Sign]:
    """Yoke's own verdict. The second sign is there to quote the message that came with it."""
    verdict, weight = (f"Cause: {cause.id}",), Weight.LIKELY if cause.symptom else Weight.STATED
    return Sign(weight, verdict), Sign(weight, verdict, given=("yoke: error:",))


def _sightings(stream: BinaryIO, phrases: set[str]) -> dict[str, _Sighting]:
    """Where each phrase first shows. Nothing else is kept, so memory does not grow with the log."""
    seen: dict[str, _Sighting] = {}
    for index, window in enumerate(windows(stream)):
        if window.fresh_start:
            seen.clear()
        haystack = Haystack(window.text)
        for phrase in phrases - seen.keys():
            if (offset := haystack.find(phrase)) is not None:
                seen[phrase] = _Sighting((index, offset), window.line_at(offset))
    return seen


def _findings(signs: Iterable[tuple[Cause, Sign]], seen: dict[str, _Sighting]) -> Iterator[_Finding]:
    def found(phrases: Phrases) -> list[_Sighting]:
        return sorted(seen[phrase] for phrase in phrases if phrase in seen)

    for cause, sign in signs:
        progress, support = found(sign.until), found(sign.given)
        standing = [sighting for sighting in found(sign.phrases) if not progress or sighting > progress[-1]]
        if standing and (support or not sign.given) and not found(sign.unless):
            yield _Finding(cause, sign.weight, [standing[0], *support[:1]])
