"""`quant_method: mxfp4`, as gpt-oss keeps its experts: weight = FP4 (E2M1) * 2 ** (scale - 127).

_blocks  uint8 [outputs, inputs / 32, 16]: two neighbouring inputs to a byte, the first one low
_scales  uint8 [outputs, inputs / 32]
"""

from dataclasses import replace

import numpy as np

from cpuinfer.checkpoint.files.stored import TensorFiles
from cpuinfer.errors import CpuinferError
from cpuinfer.model.weights.tensors import BlockMatrix

_BYTE = np.dtype(np.uint8)
_GROUP = 32


class Mxfp4:
    names = ("mxfp4",)
    notices = ()

    def __str__(self) -> str:
        return "mxfp4"

    def matrix(self, store: TensorFiles, module: str, shape: tuple[int, int]) -> BlockMatrix | None:
        if module + "_blocks" not in store:
            return None
        codes, scales = store[module + "_blocks"], store[module + "_scales"]
        if shape[1] % _GROUP:
            raise CpuinferError(f"tensor {codes.name} is for {shape[1]} inputs, not whole blocks")
        grid = (shape[0], shape[1] // _GROUP)
        codes.expect((*grid, _GROUP // 2), _BYTE)
        if scales.dtype.name == "float8_e8m0fnu":
            scales = replace(scales, dtype=_BYTE)
        scales.expect(grid, _BYTE)

        def read(start: int, stop: int) -> np.ndarray:
            parts = scales.rows(start, stop)[..., None], _as_in_gguf(codes.rows(start, stop))
            return np.concatenate(parts, axis=-1).reshape(stop - start, -1)

        return BlockMatrix(codes.name, shape, "MXFP4", read)


def _as_in_gguf(codes: np.ndarray) -> np.ndarray:
    """Reorders each block's codes as GGUF has them: byte i holds inputs i and i + 16."""
    spread = codes.astype(np.uint16)
    spread |= spread << 4
    spread &= 0x0F0F  # A byte for each input.
    first, second = np.moveaxis(spread.view(np.uint64).reshape(-1, 2, 2), 1, 0)
    out = np.empty(first.shape, np.uint64)
    for half in range(2):  # NumPy is slow along an axis of two.
        out[:, half] = first[:, half] | second[:, half] << 4
    return out.view(np.uint8).reshape(codes.shape)
