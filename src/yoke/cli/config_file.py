"""The YAML file of `--config`."""

import json
import re

import yaml

from yoke.errors import StartError

_MOST_BYTES = 1 << 20
_MOST_VALUES = 1 << 17  # counting each use of an anchor, by which a small file could stand for gigabytes


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as the number that it is in JSON, and a date as text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_config_file(path: str) -> list[tuple[int, str, str | None]]:
    """The line, key and text of each setting: JSON for a list or a map, and None for no value."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it is larger than the limit of {_MOST_BYTES} bytes")
        if not data:
            raise ValueError("it is empty")
        loader = _Loader(data)
        if (root := loader.get_single_node()) is None:
            return []
        if not isinstance(root, yaml.MappingNode) or not all(
            isinstance(key, yaml.ScalarNode) for key, _ in root.value
        ):
            raise ValueError("it must hold lines such as `max-model-len: 8192`")
        _limit_values(root)
        return [(key.start_mark.line + 1, key.value, _text(loader, node)) for key, node in root.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " The file has a no-break space, as text from a web page may." if b"\xc2\xa0" in data else ""
        raise StartError(f"{path}, line {line}, is not valid YAML: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise StartError(f"{path} is not UTF-8 text, at position {error.position}.") from None
    except LookupError:  # PyYAML's way to refuse `!!bool maybe`
        raise StartError(f"{path} is not valid YAML: a value does not fit its !!tag.") from None
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise StartError(f"Cannot read --config {path}: {getattr(error, 'strerror', error)}.") from None


def _text(loader: _Loader, node: yaml.Node) -> str | None:
    """Scalars stay as they were typed, for their flag to read: the key 0123 is not the number 83."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == "tag:yaml.org,2002:null" else str(node.value)
    if isinstance(node, yaml.SequenceNode):
        return json.dumps([_text(loader, each) for each in node.value])
    return json.dumps(loader.construct_object(node, deep=True))


def _limit_values(root: yaml.Node) -> None:
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.CollectionNode):
            nodes += [each[1] if isinstance(each, tuple) else each for each in node.value]
        if len(nodes) > _MOST_VALUES:
            raise ValueError(f"it holds more than {_MOST_VALUES} values")
