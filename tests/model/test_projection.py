"""The matrices of a layer may differ in format, which changes no matrix's bits."""

from dataclasses import replace

import numpy as np
import pytest

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.matmul.linear import Linear
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.experts import Experts
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.synthetic import SyntheticTensors
from tests.support.products import matrix_of
from tests.support.runners import all_logits, make_runner, same_bits

ATTENTION = Attention(3, 1, 24, scale=0.2, rope=None)
SPEC = ModelSpec(50, 64, ((ATTENTION, Mlp(40)), (ATTENTION, Experts(40, 3, 2, True))), 1e-5)
TOKENS = [index * index % 50 for index in range(30)]


class Changed(SyntheticTensors):
    def __init__(self, code, change):
        super().__init__(SPEC, code)
        self._change = change

    def matrix(self, role, layer=None, expert=None):
        matrix = super().matrix(role, layer, expert)
        return self._change(matrix, role.removeprefix("expert_"), expert)


def as_int8(matrix):
    """The same weights, whose sums round the same, in another format."""
    return replace(matrix, code="int8")


def as_floats(matrix):
    codes, scales, offsets = matrix.read(0, matrix.shape[0])
    groups = np.arange(matrix.shape[1]) // matrix.group
    return matrix_of(codes * scales[:, groups] + offsets[:, groups])


def products(runner):
    return sum(isinstance(operation, Linear) for operation in runner.plan.operations)


@pytest.mark.parametrize("odd", ["q", "k", "v", "gate", "up"])
def test_a_matrix_stored_apart_gives_the_bits_of_the_fused_form(odd):
    tensors = Changed("int4", lambda matrix, role, _: as_int8(matrix) if role == odd else matrix)
    apart, fused = make_runner(SPEC, tensors), make_runner(SPEC, SyntheticTensors(SPEC, "int4"))
    assert products(apart) == products(fused) + (4 if odd == "k" else 2)
    assert same_bits(all_logits(apart, TOKENS), all_logits(fused, TOKENS))


def test_plain_and_quantised_matrices_share_a_layer():
    tensors = Changed("int8", lambda m, role, _: m if role in ("k", "up") else as_floats(m))
    floats = Changed("int8", lambda matrix, *_: as_floats(matrix))
    expected = all_logits(make_runner(SPEC, floats), TOKENS)
    ours = all_logits(make_runner(SPEC, tensors), TOKENS)
    assert np.abs(ours - expected).max() < 0.01 * expected.std()


def test_experts_that_differ_in_format_are_refused_by_name():
    tensors = Changed("int4", lambda matrix, _, expert: as_int8(matrix) if expert == 2 else matrix)
    with pytest.raises(CpuinferError, match=r"gate\.1\.0 and gate\.1\.2 are quantised differently"):
        make_runner(SPEC, tensors)
