import signal

import pytest

from tests.support.tiny import write_llama

pytest_plugins = ["tests.support.browsing", "tests.support.tokenizers"]

# A shell's background job ignores Ctrl-C, and would pass that on to the programs under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("tiny"))
