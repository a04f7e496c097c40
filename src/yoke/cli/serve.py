"""`yoke serve`."""

import argparse
import os
import signal

from yoke.cli.flags import add_engine_flags, add_flags, read_engine_flags, read_flags
from yoke.errors import StartError
from yoke.log import show_logs
from yoke.server.settings import ServerConfig


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Serve a model over OpenAI's API."
    parser.usage = "%(prog)s [MODEL] [options]"
    add_serve_flags(parser)
    parser.set_defaults(run=_run)


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "server", ServerConfig)
    parser.add_argument(
        "--headless", action=argparse.BooleanOptionalAction, help="run workers for the head, and no API"
    )
    add_engine_flags(parser)


def _run(arguments: argparse.Namespace) -> None:
    # Until the server takes these signals over there is nothing to save, and workers end with their
    # parent. An exception would be slower, and a download or an import under way might swallow it.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    if key := os.environ.get("YOKE_API_KEY") or os.environ.get("VLLM_API_KEY"):
        vars(arguments).setdefault("api_key", [key])
    config, settings = read_engine_flags(arguments), read_flags(arguments, ServerConfig)

    if config.node_rank:
        from yoke.cluster.node import serve_node
        from yoke.cluster.wire import read_token

        show_logs()
        serve_node(config, config.node_rank, read_token(), drain_seconds=settings.shutdown_timeout)
    elif arguments.headless:
        raise StartError("--headless is for the nodes from --node-rank 1 on. Node 0 serves the API.")
    else:
        from yoke.server.launch import serve

        serve(config, settings)
