from types import SimpleNamespace

import pytest
from quantizers import write

from yoke.layers.checkpoint import Checkpoint
from yoke.quantization import read_quantization


@pytest.fixture
def stored(tmp_path):
    """From a quantization_config and each module's tensors to as much of a context as reading takes."""

    def store(config, modules, wanted=None):
        write(tmp_path, {f"{name}.{key}": each for name in modules for key, each in modules[name].items()})
        quantization = read_quantization({"quantization_config": config}, tmp_path, wanted)
        return SimpleNamespace(
            config=SimpleNamespace(quantization=quantization), checkpoint=Checkpoint(tmp_path)
        )

    return store
