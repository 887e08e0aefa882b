import pytest

from tests.arm import emulator


@pytest.fixture
def arm_python(tmp_path):
    if emulator.MISSING:
        pytest.skip(emulator.MISSING)
    return emulator.python(emulator.CPUS["i8mm"], tmp_path)
