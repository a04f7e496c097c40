"""Command-line flags from a dataclass of settings, and back."""

import argparse
import json
from dataclasses import MISSING, fields
from typing import Any, TypeVar, get_origin

from yoke.config import EngineConfig, flag, kind_of
from yoke.errors import StartError

Settings = TypeVar("Settings")

_METAVARS: dict[object, str] = {int: "N", float: "X"}


def add_flags(parser: argparse.ArgumentParser, title: str, table: Any) -> None:
    """A flag that is not given leaves no attribute, so each default lives only in its table."""
    group = parser.add_argument_group(title)
    for entry in fields(table):
        rules = entry.metadata
        kind = kind_of(entry)
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is not bool:
            options = {"type": kind, "metavar": _METAVARS.get(kind, entry.name.rpartition("_")[2].upper())}
        if kind is dict:
            options = {"type": json.loads, "metavar": "JSON"}
        if rules["choices"]:
            options |= {"choices": rules["choices"], "metavar": None}
        if get_origin(entry.type) is tuple:
            options |= {"nargs": "+", "action": "extend"}
        help = (
            rules["help"]
            if entry.default in (None, (), MISSING)
            else f"{rules['help']} (default: {entry.default})"
        )
        names = filter(None, (flag(entry.name), rules["short"]))
        group.add_argument(*names, default=argparse.SUPPRESS, help=help.replace("%", "%%"), **options)


def read_flags(arguments: argparse.Namespace, table: type[Settings]) -> Settings:
    names = {entry.name for entry in fields(table)}  # type: ignore[arg-type]
    given = {name: value for name, value in vars(arguments).items() if name in names}
    return table(
        **{name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    )


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    add_flags(parser, "engine", EngineConfig)


def read_engine_flags(arguments: argparse.Namespace) -> EngineConfig:
    model = arguments.positional_model
    if model is not None and vars(arguments).setdefault("model", model) != model:
        raise StartError(f"Two models are named: {model} and {arguments.model}. Give one.")
    return read_flags(arguments, EngineConfig)
