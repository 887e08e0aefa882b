import re
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from cpuinfer.errors import CpuinferError
from cpuinfer.model.weights.tensors import ArraySpec, BlockMatrix
from tests.checkpoint.reference import dequantized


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


def assert_same_model(one, other):
    """Two checkpoints have one spec, and equal values in every role."""
    assert one.spec == other.spec
    for ours, theirs in zip(_values(one), _values(other), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def _values(checkpoint):
    spec, tensors = checkpoint.spec, checkpoint.tensors
    for matrix in tensors.matrices():
        in_blocks = isinstance(matrix, BlockMatrix)
        yield matrix.read(0, matrix.shape[0]) if in_blocks else dequantized(matrix)
    for layer in (None, *range(len(spec.layers))):
        for role, tensor in spec.tensors(layer).items():
            if isinstance(tensor, ArraySpec) and not tensor.on_disk:
                yield tensors.array(role, layer)
            if tensor.bias:
                yield tensors.bias(role, layer)
