"""`yoke plan`."""

import argparse
import re

from yoke.cli.flags import add_engine_flags, read_engine_flags
from yoke.config import MAX_DEVICES


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show who would hold what, the memory and the KV capacity. No weights are read."
    parser.usage = "%(prog)s [MODEL] [--devices SIZES] [options]"
    parser.add_argument(
        "--devices",
        type=_sizes,
        metavar="SIZES",
        help="each device's free memory, such as 24G,24G,12G (default: this machine)",
    )
    add_engine_flags(parser)
    parser.set_defaults(run=_run)


def _sizes(text: str) -> list[int]:
    """Units are binary, as they are on a card's box."""
    sizes = []
    for entry in text.split(","):
        match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(?:I?B)?", entry.strip().upper())
        if not match or not float(match[1]):
            raise argparse.ArgumentTypeError(f"{entry!r} is not a size such as 24G or 512M")
        sizes.append(int(float(match[1]) * 1024 ** ("MGT".index(match[2]) + 2)))
    if len(sizes) > MAX_DEVICES:
        raise argparse.ArgumentTypeError(f"the limit is {MAX_DEVICES} devices")
    return sizes


def _run(arguments: argparse.Namespace) -> None:
    from yoke.cli.plan_report import show_plan

    chosen = "tensor_parallel_size" in arguments or "pipeline_parallel_size" in arguments
    if arguments.devices and "tensor_split" in arguments and not chosen:
        arguments.tensor_parallel_size, chosen = len(arguments.devices), True
    show_plan(read_engine_flags(arguments), arguments.devices, chosen)
