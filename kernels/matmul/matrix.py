"""A packed matrix as kernels see it, and reading one output's weights back."""

from functools import cache
from typing import Annotated

import numpy as np
from numba import types

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.formats import Format
from cpuinfer.kernels.matmul.gguf.formats import BlockFormat
from cpuinfer.kernels.matmul.product import product, widens
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.runtime.compiler import specialised
from cpuinfer.kernels.simd import vectors
from cpuinfer.kernels.simd.emit import loop, moved
from cpuinfer.kernels.simd.native import (
    BYTES,
    FLOATS,
    I64,
    PYTHON_ONLY,
    Bytes,
    Floats,
    Struct,
    as_floats,
    primitive,
)
from cpuinfer.kernels.simd.vectors import FLOATS16, Builder, Value, constant


class PackedMatrix(Struct):
    """A weight matrix in panels, or one such matrix for each expert."""

    method: Annotated[Method, PYTHON_ONLY]
    data: Bytes
    panels: int
    panel_bytes: int
    inputs: int
    group: int
    terms: int  # The terms in a group.
    depth: int  # The groups or blocks of a panel, or the lines of a plain one.
    widens: bool
    product: int


def make_matrix(data: np.ndarray, inputs: int, group: int, method: Method) -> PackedMatrix:
    """Describe packed `data`, which is [experts][panels][bytes], and compile its product."""
    step_inputs = group * method.format.block_groups if group else method.format.fields
    return PackedMatrix(
        method=method,
        data=data,
        panels=data.shape[1],
        panel_bytes=data.shape[2],
        inputs=inputs,
        group=group,
        terms=group // method.dot.term_inputs,
        depth=-(-inputs // step_inputs),
        widens=widens(method.format),
        product=product(method),
    )


@cache
def row_reader(format: Format) -> int:
    """Return the address of `read_row`, which writes the weights of one lane of a panel."""
    assert not format.rotated
    if isinstance(format, BlockFormat):
        return _block_reader(format)
    fields, line_bytes, scales_bytes = format.fields, format.line_bytes, format.scales_bytes
    grouped = bool(format.groups)

    @primitive(types.void, BYTES, BYTES, types.int64, types.int64, FLOATS)
    def read(
        builder: Builder, codes: Value, end: Value, lane: Value, count: Value, out: Value
    ) -> None:
        scales = format.scales(builder, end) if grouped else None
        lines = builder.udiv(builder.add(count, I64(fields - 1)), I64(fields))
        with loop(builder, I64(0), lines) as index:
            line = format.line(builder, moved(builder, codes, index, line_bytes))
            for field in range(fields):
                k = builder.add(builder.mul(index, I64(fields)), I64(field))
                x = format.floats(builder, line, field)
                if scales:
                    x = builder.fdiv(x, constant(FLOATS16, format.float_factor(field)))
                    x = vectors.fma(builder, x, *scales)
                with builder.if_then(builder.icmp_signed("<", k, count)):
                    builder.store(builder.extract_element(x, lane), builder.gep(out, [k]))

    def read_row(panel: Bytes, lane: int, inputs: int, group: int, out: Floats) -> None:
        size = group if grouped else inputs
        for start in range(0, inputs, size):
            end = panel + size // fields * line_bytes
            read(panel, end, lane, min(size, inputs - start), out + start)
            panel = end + scales_bytes

    return specialised(read_row, f"{format.name}_{fields}", format)


def _block_reader(format: BlockFormat) -> int:
    size, block_bytes = format.block.inputs, LANES * format.block.bytes
    row_scale = format.block.row_scale

    @primitive(types.void, BYTES, types.int64, FLOATS)
    def read(builder: Builder, block: Value, lane: Value, out: Value) -> None:
        format.read_lane(builder, block, lane, out)

    def read_row(panel: Bytes, lane: int, inputs: int, _group: int, out: Floats) -> None:
        for index in range(inputs // size):
            read(panel + index * block_bytes, lane, out + index * size)
        if row_scale:
            scale = as_floats(panel + inputs // size * block_bytes)[lane]
            for k in range(inputs):
                out[k] *= scale

    return specialised(read_row, format.name, format)
