import re
from contextlib import contextmanager

import pytest
from safetensors.torch import load_file, save_file

from cpuinfer.errors import CpuinferError


@contextmanager
def refused(*words):
    """Expect a one-line error that has these words in this order."""
    with pytest.raises(CpuinferError, match=".*".join(map(re.escape, words))) as caught:
        yield caught
    assert "\n" not in str(caught.value)


@contextmanager
def edited_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path)
