"""Transposes of 16 x 16 elements, from the shuffles within 16 bytes that every CPU has."""

from llvmlite import ir
from numba import types

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.simd.native import I8, I16, I32, I64, Function, primitive
from cpuinfer.kernels.simd.vectors import Builder, Value


def _transposer(element: ir.IntType) -> Function:
    line = ir.VectorType(element, LANES)
    side = 128 // element.width  # The elements in 16 bytes.
    halves = (0, side // 2)
    zips = [
        [start + half + i + other for start in range(0, LANES, side) for i in range(side // 2)
         for other in (0, LANES)]
        for half in halves
    ]  # fmt: skip
    joins = [[half + i + other for other in (0, LANES) for i in range(8)] for half in (0, 8)]

    def emit(builder: Builder, target: Value, source: Value, stride: Value) -> None:
        def shuffled(a: Value, b: Value, lanes: list[int]) -> Value:
            return builder.shuffle_vector(a, b, ir.VectorType(I32, LANES)(lanes))

        def at(pointer: Value, offset: Value) -> Value:
            return builder.bitcast(builder.gep(pointer, [offset]), line.as_pointer())

        lines = []
        for first in range(0, LANES, side):  # Each square of `side` is transposed where it lies.
            offsets = (builder.mul(stride, I64(first + index)) for index in range(side))
            band = [builder.load(at(source, offset), align=1) for offset in offsets]
            for _ in range(side.bit_length() - 1):
                pairs = zip(band[: side // 2], band[side // 2 :], strict=True)
                band = [shuffled(a, b, lanes) for a, b in pairs for lanes in zips]
            lines += band
        if side < LANES:
            lines = [
                shuffled(lines[i], lines[side + i], join) for join in joins for i in range(side)
            ]
        for index, value in enumerate(lines):
            builder.store(value, at(target, I64(index * LANES * element.width // 8)), align=1)

    return primitive(types.void, None, None, types.int64)(emit)


# transpose(target, source, the bytes between the source's lines). Both point to bytes.
transpose_bytes, transpose_shorts = _transposer(I8), _transposer(I16)
