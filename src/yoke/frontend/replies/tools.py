"""The tools that a request offers, and what it asks the model to do with them."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from yoke.errors import RequestError
from yoke.frontend import checks

MAX_TOOLS = 1024
MAX_TOOLS_BYTES = 2**20  # as JSON
MAX_DEPTH = 64  # of a schema or of a past call's arguments

# Wider than OpenAI's rule, as other APIs' names have dots and colons. No format's markup fits it.
NAME = re.compile(r"[\w.:/@-]{1,256}")

NOTES = {"type", "title", "description", "default", "examples", "$schema"}  # no rule on a value but its type
_LISTING = NOTES | {"properties", "required", "additionalProperties", "$defs", "definitions"}


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def offer(self) -> dict[str, Any]:
        """As templates take it. Some fail on a function that lacks a field."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}

    @property
    def schema(self) -> dict[str, Any]:
        """Of the arguments, which are an object even where the tool does not say so."""
        schema = (self.parameters or {"properties": {}}) | {"type": "object"}
        # A function takes only the parameters that it lists, but JSON Schema's default is any.
        return {"additionalProperties": False} | schema if lists_parameters(schema) else schema


class _Tool(msgspec.Struct):
    type: str = "function"
    function: Function | None = None


@dataclass(frozen=True)
class Tools:
    offered: list[dict[str, Any]] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)  # those that may be called, by name
    required: bool = False
    parallel: bool = True

    @property
    def strict(self) -> bool:
        return any(function.strict for function in self.functions.values())


def read_tools(tools: object, choice: object = "auto", parallel: bool = True) -> Tools:
    """From `tools`, `tool_choice` and `parallel_tool_calls`, as chat completions spell them."""
    functions = {} if tools is None else _functions(tools)
    match choice:
        case "none":
            return Tools()
        case "auto" | "required":
            names, required = list(functions), choice == "required"
        case {"type": "function", "function": {"name": name}}:
            names, required, parallel = [name], True, False
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            functions = {name: functions[name] for name in _known(list(_functions(allowed)), functions)}
            names, required = list(functions), mode == "required"
        case _:
            raise checks.invalid("tool_choice", "none, auto, required, a function or allowed_tools", choice)
    if required and not functions:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    offered = [function.offer for function in functions.values()]
    return Tools(offered, {name: functions[name] for name in _known(names, functions)}, required, parallel)


def lists_parameters(schema: dict[str, Any]) -> bool:
    """Whether an object's schema names its properties, and has no rule but which of them are required."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _LISTING
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )


def check_depth(name: str, value: object) -> None:
    """Templates indent the JSON that they show, so its size grows with the square of its depth."""
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (entry for entry in level if isinstance(entry, dict | list))
        level = [
            inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return
    raise RequestError(f"{name} has JSON that is nested more than {MAX_DEPTH} deep.", name)


def _functions(tools: object) -> dict[str, Function]:
    functions: dict[str, Function] = {}
    entries = checks.items("tools", tools, MAX_TOOLS)
    check_depth("tools", entries)
    try:
        parsed = msgspec.convert(entries, list[_Tool], from_attributes=True)
        size = len(msgspec.json.encode(parsed))
    except (ValueError, TypeError) as error:
        raise RequestError(f"Invalid tools: {str(error).replace('`$', '`tools')}.", "tools") from None
    if size > MAX_TOOLS_BYTES:
        raise RequestError(f"tools has {size} bytes of JSON; the limit is {MAX_TOOLS_BYTES}.", "tools")
    for tool in parsed:
        if tool.type != "function":
            raise RequestError(f"Tools of type {tool.type:.50} are not supported, only functions.", "tools")
        if tool.function is None:
            raise RequestError("A tool needs the field function.", "tools")
        name = tool.function.name
        if not NAME.fullmatch(name):
            raise RequestError(
                f"A tool's name has 1 to 256 letters, digits or _.:/@-, unlike {name!r:.50}.", "tools"
            )
        if name in functions:
            raise RequestError(f"Two tools are named {name}.", "tools")
        functions[name] = tool.function
    return functions


def _known(names: list[Any], functions: dict[str, Function]) -> list[str]:
    for name in names:
        if not isinstance(name, str) or name not in functions:
            raise checks.invalid("tool_choice", "the name of one of the tools", name)
    return names
