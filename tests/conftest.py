import pytest

from tests.support.tiny import write_llama

pytest_plugins = ["tests.support.tokenizers"]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("tiny"))
