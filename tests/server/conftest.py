import pytest
from folders import SMOL, folder_of
from serving import serving
from transformers import AutoTokenizer


@pytest.fixture(scope="session")
def server():
    """One server for most tests. Whatever they send, it must print no traceback."""
    flags = ["--served-model-name", "smol", "alias", "--max-model-len", 512, "--max-num-seqs", 4]
    with serving(SMOL, *flags, api_key="secret") as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="session")
def reference():
    return AutoTokenizer.from_pretrained(folder_of(SMOL))


@pytest.fixture(scope="session")
def proxied(checkpoint):
    """A tiny model with no chat template on two ranks, set up as if behind a proxy."""
    flags = ["-tp", 2, "--served-model-name", '<b>"tiny"</b>', "--enable-log-requests"]
    flags += ["--root-path", "/llm/a/", "--allowed-origins", '["http://LocalHost:3000/"]']
    with serving(checkpoint("gpt2-48"), *flags, api_key="secret") as server:
        yield server
        assert "Traceback" not in server.log, server.log
