"""`yoke collect-env`."""

import argparse
import json
import textwrap


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Describe this host and its packages for a bug report. Secrets are left out."
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from yoke.doctor.environment import describe_environment

    report = describe_environment()
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print("\n\n".join(_section(title, facts) for title, facts in report.items()))


def _section(title: str, facts: dict[str, str]) -> str:
    entries = [
        f"{name}:\n{textwrap.indent(value, '  ')}" if "\n" in value else f"{name}: {value}"
        for name, value in facts.items()
    ]
    return title + "\n" + textwrap.indent("\n".join(entries) or "none", "  ")
