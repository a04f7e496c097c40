"""Command-line flags from a dataclass of settings, and back."""

import argparse
import json
import re
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from functools import wraps
from types import NoneType
from typing import Any, TypeVar, get_args, get_origin

from yoke.cli.parser import Merge, json_or_text
from yoke.config import EngineConfig, flag, kind_of
from yoke.errors import StartError
from yoke.keywords import engine_config
from yoke.vllm_settings import FOREIGN

Settings = TypeVar("Settings")

_METAVARS: dict[object, str] = {int: "N", float: "X"}
_FOREIGN_PREFIX = "vllm."  # in the namespace, where it keeps these apart from a command's own settings


def add_flags(parser: argparse.ArgumentParser, title: str, table: Any) -> None:
    """A flag that is not given leaves no attribute, so each default lives only in its table."""
    group = parser.add_argument_group(title)
    for entry in fields(table):
        help = entry.metadata["help"]
        if entry.default not in (None, (), MISSING):
            help += f" (default: {entry.default})"
        names = filter(None, (flag(entry.name), entry.metadata["short"]))
        group.add_argument(*names, default=argparse.SUPPRESS, help=help.replace("%", "%%"), **_options(entry))


def read_flags(arguments: argparse.Namespace, table: type[Settings]) -> Settings:
    return table(**_given(arguments, table))


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Comes after the command's own flags, which replace any of vLLM's that have the same name."""
    parser.epilog = "vLLM's other flags are translated, ignored with a notice, or refused: docs/from-vllm.md."
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line comes first")
    add_flags(parser, "engine", EngineConfig)
    hidden = parser.add_argument_group()
    for name, foreign in FOREIGN.items():
        if flag(name) in parser._option_string_actions:
            continue
        options: dict[str, Any] = {"action": Merge, "type": json_or_text}
        if foreign.switch:
            options = {"action": argparse.BooleanOptionalAction}
        elif foreign.several:
            options = {"nargs": "+", "action": "extend"}
        names = filter(None, (flag(name), foreign.short))
        added = hidden.add_argument(*names, dest=_FOREIGN_PREFIX + name, default=argparse.SUPPRESS, **options)
        added.help = argparse.SUPPRESS


def read_engine_flags(arguments: argparse.Namespace) -> EngineConfig:
    model = arguments.positional_model
    if model is not None and vars(arguments).setdefault("model", model) != model:
        raise StartError(f"Two models are named: {model} and {arguments.model}. Give one.")
    for name in ("api_key", "served_model_name"):  # they took one value once, and a model could follow
        if "model" not in arguments and len(getattr(arguments, name, ())) > 1:
            raise StartError(f"{flag(name)} took several values, and no model is named. Put the model first.")
    settings = _given(arguments, EngineConfig)
    for name, value in vars(arguments).items():
        if name.startswith(_FOREIGN_PREFIX):
            settings[name.removeprefix(_FOREIGN_PREFIX)] = value
    return engine_config(settings.pop("model", EngineConfig.model), settings, flag)


def _given(arguments: argparse.Namespace, table: Any) -> dict[str, Any]:
    names = {entry.name for entry in fields(table)}
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in vars(arguments).items()
        if name in names
    }


def _options(entry: Field[Any]) -> dict[str, Any]:
    kind, rules = kind_of(entry), entry.metadata
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind is dict:
        return {"action": Merge, "type": _json_object, "metavar": "JSON"}
    read = str if rules["size"] else kind  # the table reads sizes, as `LLM` takes them too
    options = {
        "type": _or_none(read) if NoneType in get_args(entry.type) else read,
        "metavar": _METAVARS.get(kind, entry.name.rpartition("_")[2].upper()),
    }
    if rules["choices"]:
        options["metavar"] = f"{{{','.join(rules['choices'])}}}"
    if get_origin(entry.type) is tuple:
        options |= {"nargs": "+", "action": "extend"}
    return options


def _or_none(read: Callable[[str], object]) -> Callable[[str], object]:
    """Launchers written in Python pass None for a setting that they leave alone."""
    return wraps(read, updated=())(lambda text: None if text == "None" else read(text))


def _json_object(text: str) -> dict[str, Any]:
    if re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", text):  # the old form of --limit-mm-per-prompt
        return {key: int(count) for key, count in re.findall(r"(\w+)=(\d+)", text)}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.200} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r:.200} is not a JSON object")
    return value
