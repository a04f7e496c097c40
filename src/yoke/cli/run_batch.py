"""`yoke run-batch`."""

import argparse

from yoke.batch.settings import BatchConfig
from yoke.cli.flags import add_engine_flags, add_flags, read_engine_flags, read_flags


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Answer a file of requests in OpenAI's batch format, in order. After an interruption, the same "
        "command goes on from where the output ends."
    )
    parser.usage = "%(prog)s [MODEL] -i FILE -o FILE [options]"
    add_flags(parser, "batch", BatchConfig)
    add_engine_flags(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    config, settings = read_engine_flags(arguments), read_flags(arguments, BatchConfig)
    from yoke.batch.job import run_job

    run_job(config, settings)
