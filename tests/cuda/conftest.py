"""These tests run in Triton's interpreter, or on the first GPU if YOKE_TEST_GPU is set."""

import os
from unittest import mock

import pytest

SETTINGS = {"TRITON_INTERPRET": "0" if os.environ.get("YOKE_TEST_GPU") else "1"}

# Triton decides how a kernel runs when it is defined. Other tests must not inherit the choice.
with mock.patch.dict(os.environ, SETTINGS):
    import yoke.backends.cuda.backend  # noqa: F401
    from yoke.backends.cuda.card import open_card


@pytest.fixture(scope="module", autouse=True)
def environment():
    with mock.patch.dict(os.environ, SETTINGS):
        yield


@pytest.fixture(scope="module")
def card(environment):
    return open_card(0, pinned=True)


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        metafunc.parametrize("dtype", ["float16"] + ["bfloat16"] * (SETTINGS["TRITON_INTERPRET"] == "0"))
