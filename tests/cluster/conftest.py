from contextlib import contextmanager
from pathlib import Path

import pytest
from serving import TOKEN
from streams import open_streams, texts

TOKENS = 100


class Faults:
    """Processes that are started with `env` take their cues from files. faults/sitecustomize.py has them."""

    def __init__(self, folder):
        self._folder = folder
        self.env = TOKEN | {"PYTHONPATH": str(Path(__file__).parent / "faults"), "FAULTS": str(folder)}

    def cue(self, name):
        (path := self._folder / name).touch()
        return path

    def undisturbed(self, server):
        return texts(open_streams(server, TOKENS))

    @contextmanager
    def streams(self, server):
        """Steps crawl inside the block, so that on any machine its strike lands inside the streams."""
        slow = self.cue("slow")
        yield open_streams(server, TOKENS)
        slow.unlink()


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)
