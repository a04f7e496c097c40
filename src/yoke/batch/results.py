"""The output file. It only grows, in the input's order, so it is its own record of what is done."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec

from yoke.batch.lines import Line
from yoke.errors import YokeError
from yoke.server.errors import describe, error_body

_BOM = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class Result:
    data: bytes  # a whole line
    failed: bool


class _Written(msgspec.Struct):
    error: Any


def success(line: Line, body: bytes) -> Result:
    return _result(line, 200, msgspec.Raw(body), None)


def failure(line: Line, error: Exception) -> Result:
    """OpenAI's clients look for it in `response`, and vLLM's in `error`, so both have it."""
    status, message, param = describe(error)
    body = error_body(status, message, param)
    summary = {"code": body["error"]["type"], "message": message, "param": param, "line": line.number}
    return _result(line, status, body, summary)


def _result(line: Line, status: int, body: object, error: object) -> Result:
    fields = {
        "id": f"batch_req_{line.id}",
        "custom_id": line.custom_id,
        "response": {"status_code": status, "request_id": line.id, "body": body},
        "error": error,
    }
    return Result(msgspec.json.encode(fields) + b"\n", error is not None)


class Results:
    def __init__(self, path: str) -> None:
        self.path = path
        self.written = self.failed = 0
        with self._errors():
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115
            self._regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
            if self._regular:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self) -> None:
        self._file.close()

    def resume(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that have no result yet. A file that holds anything but their results is left alone."""
        if not self._regular:
            return lines
        with self._errors(), open(self.path, "rb") as file:
            if file.read(len(_BOM)) != _BOM:
                file.seek(0)
            while True:
                start = file.tell()
                if not (data := file.readline(64)):  # enough to know it by, whatever the file is
                    return lines
                if data.isspace():
                    continue
                line = next(lines, None)
                if not line or not _begins_result(data, line):
                    raise self._unrelated(line)
                if not data.endswith(b"\n"):
                    data += file.readline()
                if (written := _whole(data)) is None:
                    if file.read(1):
                        raise self._unrelated(line)
                    self._file.truncate(start)
                    return chain([line], lines)
                self.written += 1
                self.failed += written.error is not None

    def write(self, results: list[Result]) -> None:
        data = memoryview(b"".join(each.data for each in results))
        with self._errors():
            while data:
                data = data[self._file.write(data) :]
        self.written += len(results)
        self.failed += sum(each.failed for each in results)

    def _unrelated(self, line: Line | None) -> YokeError:
        where = f"at line {line.number} of the input" if line else "after the input's end"
        return YokeError(
            f"{self.path} holds something other than the results of this model, flags and input, {where}. "
            "It was left as it is. Remove it, or give another --output-file."
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise YokeError(f"Another run is writing to {self.path}.") from None
        except OSError as error:
            raise YokeError(f"Cannot write to {self.path}: {error.strerror}.") from None


def _begins_result(data: bytes, line: Line) -> bool:
    """A write that was cut short leaves only part of the opening."""
    opening = b'{"id":"batch_req_%b"' % line.id.encode()
    return data.startswith(opening) or opening.startswith(data)


def _whole(data: bytes) -> _Written | None:
    try:
        return msgspec.json.decode(data, type=_Written) if data.endswith(b"\n") else None
    except ValueError:
        return None
