from functools import cache

import pytest

from tests.retrieval import tiny_encoders


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """By name, a tiny encoder's folder and sentence-transformers' model of it."""

    @cache
    def written(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, tiny_encoders.write(name, folder)

    return written
