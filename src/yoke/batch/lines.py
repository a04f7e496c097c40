"""The input file. It is read line by line, and a bad line carries its fault."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import msgspec

from yoke.errors import RequestError, YokeError
from yoke.frontend import limits

MOST_BYTES = limits.MAX_BODY_BYTES_WITH_IMAGES  # in a line


class Entry(msgspec.Struct):
    custom_id: str | int
    url: str
    body: msgspec.Raw
    method: str = "POST"


class _Named(msgspec.Struct):
    custom_id: str | int


@dataclass(frozen=True)
class Line:
    number: int
    id: str  # a digest of the run's setup and the lines up to this one, by which its result is recognized
    size: int
    custom_id: str | int | None
    entry: Entry | RequestError


def read_lines(path: str, setup: str) -> Iterator[Line]:
    digest = hashlib.blake2b(setup.encode(), digest_size=16)
    # A database with no name moves to a temporary file as it grows, where a set would fill the memory.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE ids (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for number, data in _split(path):
            digest.update(b"\n" + data)
            custom_id, entry = _parse(data)
            if custom_id is not None and (first := _first_use(seen, custom_id, number)) != number:
                entry = RequestError(f"Line {first} has the same custom_id.", "custom_id")
            yield Line(number, digest.hexdigest(), len(data), custom_id, entry)


def count_lines(path: str) -> int | None:
    """None for a pipe, which can be read only once."""
    return sum(1 for _ in _split(path)) if os.path.isfile(path) else None


def _split(path: str) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers. One over the limit is cut, just past it."""
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            for number, text in enumerate(iter(lambda: file.readline(MOST_BYTES + 1), ""), 1):
                if number == 1 and text.startswith(("\udcff\udcfe", "\udcfe\udcff")):
                    raise YokeError(f"{path} is in UTF-16. Save it as UTF-8.")
                if len(text) > MOST_BYTES and not text.endswith("\n"):
                    while (rest := file.readline(1 << 20)) and not rest.endswith("\n"):
                        pass
                else:  # files that were joined have a BOM at each joint
                    text = text.removeprefix("\ufeff").strip()
                if text:
                    yield number, text.encode(errors="surrogateescape")
    except OSError as error:
        raise YokeError(f"Cannot read {path}: {error.strerror}.") from None


def _parse(data: bytes) -> tuple[str | int | None, Entry | RequestError]:
    if len(data) > MOST_BYTES:
        return None, RequestError(f"The line is larger than the limit of {MOST_BYTES} bytes.")
    custom_id = None
    try:
        data.decode()
        custom_id = msgspec.json.decode(data, type=_Named).custom_id
        return custom_id, msgspec.json.decode(data, type=Entry)
    except UnicodeError as error:
        fault = f"is not UTF-8 text: {error}"
    except msgspec.ValidationError as error:
        fault = f"is not a batch request: {str(error).replace('`$.', '`')}"
    except (msgspec.DecodeError, RecursionError) as error:
        fault = f"is not valid JSON: {error}. Each request must be one whole line"
    return custom_id, RequestError(f"The line {fault}.")


def _first_use(seen: sqlite3.Connection, custom_id: str | int, number: int) -> int:
    key = hashlib.blake2b(str(custom_id).encode(), digest_size=16).digest()
    if seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, number)).rowcount:
        return number
    return int(seen.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()[0])
