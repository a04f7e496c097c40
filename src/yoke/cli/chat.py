"""`yoke chat` and `yoke complete`."""

import argparse
import os
from dataclasses import dataclass

from yoke.cli.flags import add_flags, read_flags
from yoke.config import setting

_KEY_VARIABLES = ("YOKE_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")


@dataclass(frozen=True, kw_only=True)
class Completing:
    url: str = setting("http://127.0.0.1:8000/v1", "the server, with or without /v1")
    model_name: str | None = setting(None, "the model's name in the API (default: the server's first)")
    api_key: str | None = setting(None, f"the server's key (default: ${', $'.join(_KEY_VARIABLES)})")
    quick: str | None = setting(None, "send this one message, print the reply and exit", short="-q")
    max_tokens: int | None = setting(None, "most tokens in a reply (default: the server's)")
    temperature: float | None = setting(None, "0 is greedy (default: the server's)")


@dataclass(frozen=True, kw_only=True)
class Chatting(Completing):
    system_prompt: str | None = setting(None, "the system message that opens the conversation")


def register(parser: argparse.ArgumentParser, *, chats: bool) -> None:
    parser.description = "Each line is sent to a running server. Ctrl-C ends a reply, and Ctrl-D the program."
    parser.usage = "%(prog)s [options]"
    table = Chatting if chats else Completing
    add_flags(parser, "options", table)
    parser.set_defaults(run=_run, table=table)


def _run(arguments: argparse.Namespace) -> None:
    from yoke.cli.client import Client
    from yoke.cli.conversation import Conversation

    settings = read_flags(arguments, arguments.table)
    key = settings.api_key or next(filter(None, map(os.environ.get, _KEY_VARIABLES)), None)
    client = Client(settings.url, key)
    options = {
        "model": settings.model_name or client.first_model(),
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
    }
    opening = None
    if isinstance(settings, Chatting):
        opening = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
    conversation = Conversation(client, options, opening)
    if settings.quick is None:
        conversation.run()
    else:
        conversation.say(settings.quick)
