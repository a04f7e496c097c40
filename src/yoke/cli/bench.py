"""`yoke bench`."""

import argparse

from yoke.bench.settings import Latency, Load, Output, Prompts, Throughput
from yoke.cli.flags import add_engine_flags, add_flags, read_engine_flags, read_flags


def register(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for name, table, help in (
        ("latency", Latency, "time one batch after another, in process"),
        ("throughput", Throughput, "time many prompts given all at once, in process"),
        ("serve", Load, "put load on any OpenAI-compatible server"),
    ):
        kind = kinds.add_parser(
            name, help=help, description=f"{help.capitalize()}.", usage="%(prog)s [options]"
        )
        add_flags(kind, name, table)
        add_flags(kind, "prompts", Prompts)
        add_flags(kind, "output", Output)
        if table is not Load:
            add_engine_flags(kind)
        kind.set_defaults(run=_run, table=table)


def _run(arguments: argparse.Namespace) -> None:
    from yoke.bench.report import publish

    plan, prompts = read_flags(arguments, arguments.table), read_flags(arguments, Prompts)
    output = read_flags(arguments, Output)
    if isinstance(plan, Load):
        from yoke.bench.remote import measure_server

        run = measure_server(plan, prompts)
    else:
        from yoke.bench.local import measure_engine

        run = measure_engine(read_engine_flags(arguments), plan, prompts)
    publish(run, vars(plan) | vars(prompts), output)
