"""`yoke doctor`."""

import argparse
import json
import logging
from dataclasses import asdict

from yoke.cli.flags import read_engine_flags, read_flags
from yoke.cli.serve import add_serve_flags
from yoke.errors import StartError
from yoke.log import show_logs
from yoke.server.settings import ServerConfig

_JOIN_SECONDS = 12


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Check what `yoke serve` would need with the same flags, and time the collectives. No weights are "
        f"read. With --nnodes, run it on every node within {_JOIN_SECONDS} s, or raise --join-timeout."
    )
    parser.usage = "%(prog)s [MODEL] [--json] [the flags of serve]"
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_serve_flags(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from yoke.cli.checkup import Checkup

    show_logs()
    logging.getLogger("yoke.cluster.supervisor").setLevel(logging.WARNING)  # it would describe the stand-in
    named = bool(arguments.positional_model) or "model" in arguments
    vars(arguments).setdefault("join_timeout", _JOIN_SECONDS)
    checkup = Checkup(read_engine_flags(arguments), read_flags(arguments, ServerConfig), named)
    checks = []
    for check in checkup.run():
        checks.append(check)
        if not arguments.json:
            print(f"{check.status:8}{check.name:15}{check.detail}", flush=True)
            if check.cause:
                print(f"{'':23}{check.cause}: {check.remedy}", flush=True)

    failed = next((check for check in checks if check.status == "failed"), None)
    if arguments.json:
        report = {
            "ok": failed is None,
            "cause": failed and failed.cause,
            "remedy": failed and failed.remedy,
            "checks": [asdict(check) for check in checks],
            "collectives": checkup.speeds,
        }
        print(json.dumps(report, indent=2))
    if failed and failed.cause:
        raise StartError(failed.detail, failed.cause)
