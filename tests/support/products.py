"""One matrix product at a time."""

import ctypes

import numpy as np

from cpuinfer.kernels.matmul.linear import Linear
from cpuinfer.kernels.matmul.matrix import row_reader
from cpuinfer.kernels.matmul.prepare import prepare, prepared_width
from cpuinfer.kernels.runtime.plan import Plan
from cpuinfer.kernels.simd import target
from cpuinfer.model.weights.loader import Loader, MatrixSlice
from cpuinfer.model.weights.tensors import Matrix
from tests.support.runners import pool, rows_of


def matrix_of(values):
    return Matrix("the.tensor", values.shape, values.dtype, lambda a, b: values[a:b])


def pack(matrix, dtype="fp16", dot=None):
    matrix = matrix_of(matrix) if isinstance(matrix, np.ndarray) else matrix
    loader = Loader(target.instruction_set(), dot and (lambda _: dot))
    weights = loader.reserve([[MatrixSlice(matrix, range(matrix.shape[0]))]], dtype)
    loader.fill(pool(), lambda _: None)
    return weights


def multiply(values, weights, threads=2, **then):
    x, out, before = rows_of(values), rows_of(np.zeros((len(values), 16 * weights.panels))), []
    if width := prepared_width(weights):
        before.append(prepare(x, x := rows_of(np.zeros((len(values), width))), weights))
    pool(threads).run(Plan([*before, Linear(x=x, weights=weights, out=out, **then)]))
    return out.data[:, : out.width]


def read_back(weights):
    """The weights as an embedding reads them."""
    read = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(row_reader(weights.method.format))
    rows = np.full((16 * weights.panels, weights.inputs + 1), 7, np.float32)
    for index, row in enumerate(rows):
        panel = weights.data[0, index // 16].ctypes.data
        read(panel, index % 16, weights.inputs, weights.group, row.ctypes.data)
    assert (rows[:, -1] == 7).all()
    return rows[:, :-1]
