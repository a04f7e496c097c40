import pytest
from folders import SMOL, folder_of

from yoke.frontend.tokenizer import Tokenizer, load_pretrained


@pytest.fixture(scope="session")
def pretrained():
    return load_pretrained(folder_of(SMOL))


@pytest.fixture(scope="session")
def tokenizer(pretrained):
    return Tokenizer(pretrained)
