"""NVFP4: weight = FP4 (E2M1) * the FP8 (E4M3) scale of its 16 inputs * the tensor's scale.

ModelOpt        compressed-tensors
weight          weight_packed        uint8 [outputs, inputs / 2]: the first of two inputs is low
weight_scale    weight_scale         float8_e4m3fn [outputs, inputs / 16]
weight_scale_2  weight_global_scale  a single float, which in compressed-tensors divides
"""

import numpy as np

from cpuinfer.checkpoint.files.stored import DiskArray
from cpuinfer.checkpoint.quantized.packing import (
    FP8,
    as_matrix,
    fp8_codes,
    unpack,
    with_zero_points,
)
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS, TWICE_FP4
from cpuinfer.model.weights.tensors import BlockMatrix, Codes, QuantizedMatrix, with_row_scales

GROUP = 16
_FORMAT = BLOCK_FORMATS["NVFP4"]


def nvfp4_matrix(
    codes: DiskArray,
    scales: DiskArray,
    tensor_scale: DiskArray,
    shape: tuple[int, int],
    *,
    divides: bool = False,
) -> QuantizedMatrix | BlockMatrix:
    """Reads the rows as GGUF's blocks of 64 inputs, or as 8-bit codes if they do not fill those."""
    outputs, inputs = shape
    if inputs % GROUP:
        raise CpuinferError(f"tensor {codes.name} is for {inputs} inputs, not whole groups of 16")
    codes.expect((outputs, inputs // 2), np.dtype(np.uint8))
    scales.expect((outputs, inputs // GROUP), FP8)
    tensor_scale = as_matrix(tensor_scale).expect((1, 1))

    def read_factor() -> np.float32:
        value = np.float32(tensor_scale.finite()[0, 0])
        if divides and abs(value) < np.finfo(np.float32).tiny:
            raise CpuinferError(f"tensor {tensor_scale.name} is zero; the file is damaged")
        return np.float32(1) / value if divides else value

    def read_scales(start: int, stop: int) -> np.ndarray:
        stored = fp8_codes(scales, start, stop)
        if stored.max(initial=0) > 0x80:
            raise CpuinferError(f"tensor {scales.name} holds a negative scale; the file is damaged")
        return stored

    def read_blocks(start: int, stop: int) -> np.ndarray:
        # In GGUF, byte i of a group holds inputs i and i + 8.
        halves = unpack(codes.rows(start, stop), 4).view(np.uint64)
        paired = (halves[:, 0::2] | halves[:, 1::2] << 4).view(np.uint8)
        grid = (stop - start, inputs // _FORMAT.block.inputs, -1)
        blocks = np.concatenate([read_scales(start, stop).reshape(grid), paired.reshape(grid)], 2)
        return with_row_scales(blocks.reshape(stop - start, -1), read_factor())

    def read_codes(start: int, stop: int) -> Codes:
        values = (np.array(TWICE_FP4) + _FORMAT.zero).astype(np.uint8)
        steps = read_scales(start, stop).view(FP8).astype(np.float32) / 2 * read_factor()
        unsigned = values[unpack(codes.rows(start, stop), 4)]
        return with_zero_points(unsigned, steps, _FORMAT.zero, scales)

    if inputs % _FORMAT.block.inputs:
        return QuantizedMatrix(codes.name, shape, "int8", GROUP, read_codes)
    return BlockMatrix(codes.name, shape, _FORMAT.name, read_blocks)
