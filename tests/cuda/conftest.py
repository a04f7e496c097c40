"""These tests run in Triton's interpreter, or on the first GPU if YOKE_TEST_GPU is set."""

import os
from unittest import mock

import pytest
import torch

SETTINGS = {"TRITON_INTERPRET": "0" if os.environ.get("YOKE_TEST_GPU") else "1"}

# Triton decides how a kernel runs when it is defined. Other tests must not inherit the choice.
with mock.patch.dict(os.environ, SETTINGS):
    from rigs import LLAMA, dummy_config, open_backend

    import yoke.backends.cuda.backend  # noqa: F401
    from yoke.backends.cuda.card import open_card
    from yoke.model_config import read_model_config


@pytest.fixture(scope="module", autouse=True)
def environment():
    with mock.patch.dict(os.environ, SETTINGS):
        yield


@pytest.fixture(scope="module")
def card(environment):
    return open_card(0, pinned=True)


@pytest.fixture
def reference(tmp_path):
    torch.manual_seed(0)
    config = dummy_config(tmp_path, LLAMA)
    return open_backend(config, read_model_config(tmp_path, config), None)[0]


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        metafunc.parametrize("dtype", ["float16"] + ["bfloat16"] * (SETTINGS["TRITON_INTERPRET"] == "0"))
