import pytest

from tests.support.serving import serving
from tests.support.tiny import write_llama


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """A tiny model whose context takes minutes to fill, so a request can stay open."""
    return write_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=32768)


@pytest.fixture(scope="package")
def server(long_model):
    with serving(long_model, "--served-model-name", "tiny", "org/alias") as running:
        yield running
        assert "Traceback" not in running.log()
