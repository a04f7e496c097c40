"""The entry point. Subcommands import their heavy parts only when they run, which keeps `--help` quick."""

import argparse
import os
import resource
import sys
from collections.abc import Sequence

from yoke import __version__
from yoke.cli import bench, chat, collect_env, doctor, explain, plan, run_batch, serve
from yoke.cli.parser import Parser
from yoke.errors import YokeError

_MOST_FILES = 65536


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="yoke", description="An LLM inference and serving engine.")
    parser.add_argument("--version", action="version", version=f"yoke {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    serve.register(commands.add_parser("serve", help="serve a model over OpenAI's API"))
    chat.register(commands.add_parser("chat", help="talk to a running server"), chats=True)
    chat.register(commands.add_parser("complete", help="have a running server continue text"), chats=False)
    run_batch.register(
        commands.add_parser("run-batch", help="answer a file of requests in OpenAI's batch format")
    )
    plan.register(commands.add_parser("plan", help="show who would hold what, without loading weights"))
    bench.register(commands.add_parser("bench", help="measure latency, throughput or a running server"))
    doctor.register(commands.add_parser("doctor", help="check that this host can serve, and say why not"))
    explain.register(commands.add_parser("explain", help="name the cause of a failure, from its log"))
    collect_env.register(commands.add_parser("collect-env", help="describe this host for a bug report"))
    return parser


def main(words: Sequence[str] | None = None) -> int:
    try:
        arguments = build_parser().parse_args(words)
        _allow_many_connections()
        arguments.run(arguments)
    except YokeError as error:
        print(f"yoke: error: {error}", *error.__notes__, sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 141
    return 0


def _allow_many_connections() -> None:
    """Each stream is an open file, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
