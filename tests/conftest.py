from functools import cache

import checkpoints
import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From the name of a shape to a folder with random weights in that shape."""
    return cache(lambda shape: checkpoints.save(tmp_path_factory.mktemp(shape), checkpoints.CONFIGS[shape]()))
