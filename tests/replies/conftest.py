import pytest
import scripted
from serving import serving


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="session")
def server(reciter):
    """It reasons and calls tools as Qwen3 does. Whatever it is sent, it must print no traceback."""
    with serving(reciter, "--served-model-name", "m", api_key="secret") as server:
        yield server
        assert "Traceback" not in server.log, server.log
