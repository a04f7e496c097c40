"""An argument parser that takes flags as every version of vLLM has spelt them, and from `--config`."""

import argparse
import json
import re
from collections import deque
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NoReturn

from yoke.config import flag
from yoke.vllm_settings import YOKE_ONLY

_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?:\.(?P<keys>[^=\s]+))?(?:=(?P<value>.*))?", re.DOTALL)
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_MOST_KEYS = 64


class Merge(argparse.Action):
    """For JSON flags: objects given one after another, or by dotted keys, add up."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, _merged(getattr(namespace, self.dest, None), values))


class Parser(argparse.ArgumentParser):
    """It rewrites a command's words into argparse's own spelling. Subcommands inherit the class."""

    _place = ""  # in the config file, while that is read

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        if args is None or self._subparsers:
            return super().parse_known_args(args, namespace)
        words, known = self._respell(args), self._option_string_actions
        namespace, rest = super().parse_known_args(words, namespace)
        if (path := getattr(namespace, "config", None)) is not None:
            typed = {known[name].dest for word in words if (name := word.partition("=")[0]) in known}
            if namespace.positional_model is not None:
                typed.add("model")
            vars(namespace).update(item for item in self._read_config(path).items() if item[0] not in typed)
        return namespace, rest

    def error(self, message: str) -> NoReturn:
        super().error(self._place + message)

    def _respell(self, args: Sequence[str]) -> list[str]:
        words, result = deque(args), []
        dotted: dict[str, dict[str, Any]] = {}
        while words and words[0] != "--":
            match = _FLAG.fullmatch(word := words.popleft())
            if not match or not (name := self._resolve(match["name"])):
                result.append(word)
                continue
            action, value = self._option_string_actions[name], match["value"]
            following = value if value is not None else words[0] if words else ""
            if match["keys"]:
                if not isinstance(action, Merge):
                    self.error(f"{name} is not a JSON flag, so it has no key {match['keys']}")
                if match["keys"].count(".") >= _MOST_KEYS:
                    self.error(f"{name} has more than {_MOST_KEYS} keys in a row")
                if value is None and (not words or words[0].startswith("--")):
                    self.error(f"{word} needs a value")
                text = words.popleft() if value is None else value
                _put(dotted.setdefault(action.option_strings[0], {}), match["keys"], text)
            elif isinstance(action, argparse.BooleanOptionalAction):
                if value is None and following.lower() in _TRUTH:
                    value = words.popleft()
                result.append(self._switch(action, name, value))
            elif action.nargs == "+" and following.startswith("["):
                result += [f"{name}={each}" for each in self._strings(name, value or words.popleft())]
            else:
                result.append(name if value is None else f"{name}={value}")
        return [*result, *(f"{name}={json.dumps(value)}" for name, value in dotted.items()), *words]

    def _resolve(self, typed: str) -> str | None:
        """The flag's full name, or None for a short one with its value attached, as in -O3."""
        name, known = typed.replace("_", "-"), self._option_string_actions
        if name in known:
            return name
        if not name.startswith("--"):
            return None
        matches = [each for each in known if each.startswith(name)]
        matches = [each for each in matches if known[each].dest not in YOKE_ONLY] or matches
        if len(matches) > 1:
            self.error(f"{typed} could be {', '.join(matches)}")
        if not matches:
            close = get_close_matches(name.lower(), known, n=1, cutoff=0.8)
            self.error(f"{typed} is not a known flag" + (f". Did you mean {close[0]}?" if close else ""))
        return matches[0]

    def _switch(self, action: argparse.Action, name: str, value: str | None) -> str:
        if (truth := _TRUTH.get("true" if value is None else value.strip().lower())) is None:
            self.error(f"{name} takes true or false, not {value!r}")
        on, off = action.option_strings[:2]
        return on if truth != (name == off) else off

    def _strings(self, name: str, text: str) -> list[str]:
        items = json_or_text(text)
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            self.error(f"""{name} takes words, or one JSON list of strings, quoted as in '["a", "b"]'""")
        return items

    def _read_config(self, path: str) -> dict[str, Any]:
        from yoke.cli.config_file import read_config_file

        namespace, lines = argparse.Namespace(), dict[str, int]()
        for line, key, text in read_config_file(path):
            self._place = f"{path}, line {line}: "
            head, dot, keys = key.partition(".")
            name = self._resolve(flag(head.lstrip("-").lower()))
            assert name
            dest = self._option_string_actions[name].dest
            if dest in ("config", "help"):
                self.error(f"{name} belongs on the command line")
            if not keys and lines.setdefault(dest, line) != line:
                self.error(f"{key} was already set on line {lines[dest]}")
            if dest == "api_key" and text in (None, "[]"):
                self.error(f"{key} is empty, which would leave the server open")
            if text is not None:
                super().parse_known_args(self._respell([f"{name}{dot}{keys}={text}"]), namespace)
        self._place = ""
        return {name: value for name, value in vars(namespace).items() if value != self.get_default(name)}


def json_or_text(text: str) -> Any:
    if text in ("None", "True", "False"):  # as a Python launcher prints them
        return {"True": True, "False": False}.get(text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _put(target: dict[str, Any], keys: str, text: str) -> None:
    """`a.b` sets a nested key, and `a.b+` adds to a list."""
    *parents, last = keys.removesuffix("+").split(".")
    for key in parents:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    if keys.endswith("+"):
        earlier = target[last] if isinstance(target.get(last), list) else []
        target[last] = [*earlier, *map(json_or_text, text.split(","))]
    else:
        target[last] = json_or_text(text)


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
