"""`yoke explain`."""

import argparse
import json
import sys
import textwrap
from typing import TYPE_CHECKING

from yoke.errors import YokeError

if TYPE_CHECKING:
    from yoke.doctor.diagnosis import Diagnosis

_UNKNOWN = (
    "This log shows no failure that Yoke knows. If the run did fail, give the whole log of every node, "
    "from a run with NCCL_DEBUG=INFO, or run `yoke doctor` on the host."
)


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Name the root cause in a log of Yoke, vLLM, SGLang, Ray, NCCL or torch."
    parser.add_argument("log", nargs="?", default="-", metavar="LOG", help="a file (default: standard input)")
    parser.add_argument("--json", action="store_true", help="print JSON, whose `cause` is an id or null")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    diagnosis = _read(arguments.log)
    text = json.dumps(_fields(diagnosis), indent=2) if arguments.json else _report(diagnosis)
    # A quoted line may hold characters that the terminal's encoding lacks.
    sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "replace"))


def _read(log: str) -> "Diagnosis | None":
    from yoke.doctor.diagnosis import diagnose

    if log == "-":
        if sys.stdin.isatty():
            print("Paste the log, then press Ctrl-D.", file=sys.stderr)
        return diagnose(sys.stdin.buffer)
    try:
        with open(log, "rb") as stream:
            return diagnose(stream)
    except OSError as error:
        raise YokeError(f"Cannot read {log}: {error.strerror}.") from None


def _fields(diagnosis: "Diagnosis | None") -> dict[str, object]:
    cause = diagnosis.cause if diagnosis else None
    return {
        "cause": cause and cause.id,
        "explanation": cause and cause.explanation,
        "remedy": cause and cause.remedy,
        "remedy_untested": cause and cause.untested,
        "lines": [line._asdict() for line in diagnosis.lines] if diagnosis else [],
    }


def _report(diagnosis: "Diagnosis | None") -> str:
    if diagnosis is None:
        return _wrap(_UNKNOWN)
    cause = diagnosis.cause
    caveat = " (Not tested on the hardware that it is for.)" if cause.untested else ""
    quotes = "\n".join(f"  line {line.number}: {line.text}" for line in diagnosis.lines)
    remedy = _wrap(f"Remedy: {cause.remedy}{caveat}")
    return f"Cause: {cause.id}\n{_wrap(cause.explanation)}\n\n{quotes}\n\n{remedy}"


def _wrap(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)
