"""Weights made from integer arithmetic, equal on every machine."""

import ctypes
import hashlib
import math
import os
import weakref
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from cpuinfer.kernels.matmul.gguf.fields import Fp8Scale, PowerScale
from cpuinfer.kernels.matmul.gguf.formats import BlockFormat
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.adapter import Adapter, Factors, Place
from cpuinfer.model.weights.tensors import (
    AnyMatrix,
    ArraySpec,
    BlockMatrix,
    Codes,
    DiskTable,
    Matrix,
    MatrixSpec,
    QuantizedMatrix,
    TablePart,
)

_GROUP = 64
_ANY_ROWS = 512
_MFD_CLOEXEC = 1


def noise(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return multiples of 1/128 in [-1, 1), which fp16 and bf16 both hold exactly."""
    data = hashlib.shake_128(str(seed).encode()).digest(math.prod(shape))
    return np.frombuffer(data, np.int8).reshape(shape).astype(np.float32) / 128


def random_blocks(seed: int, shape: tuple[int, int], format: BlockFormat) -> np.ndarray:
    """Return rows of any codes, with scales of either sign that keep weights below about 1/4."""
    block = format.block
    size = (shape[0], shape[1] // block.inputs)
    blocks = (noise(seed, (*size, block.bytes)) * 128 + 128).astype(np.uint8)
    for scale in filter(None, (block.scale, block.offset)):
        if isinstance(scale, PowerScale):
            blocks[..., scale.at] = 120 + blocks[..., scale.at] % 3
        elif isinstance(scale, Fp8Scale):
            blocks[..., scale.at : scale.at + scale.groups] %= 0x7F
        else:
            unit = np.float32(1 / (4 * format.largest * (32 if scale.integer else 1) * scale.unit))
            values = noise(seed + 1 + scale.at, (*size, 1)) * unit
            halves = values[..., 0].astype(np.float16).view(np.uint16)
            for bits in scale.half:  # Each fills its byte from `shift` up.
                blocks[..., bits.at] &= (1 << bits.shift) - 1
                blocks[..., bits.at] |= (halves >> bits.to << bits.shift).astype(np.uint8)
    rows = blocks.reshape(shape[0], -1)
    if block.row_scale:
        row_scales = noise(seed + 1, (shape[0], 1)) / 8192
        return np.hstack([rows, row_scales.view(np.uint8)])
    return rows


def synthetic_adapter(spec: ModelSpec, seed: int, rank: int) -> Adapter:
    """Return an adapter for every matrix of a model's layers."""
    factors: dict[Place, Factors] = {}
    for layer in range(len(spec.layers)):
        for role, matrix in spec.tensors(layer).items():
            if isinstance(matrix, MatrixSpec):
                start, experts = zlib.crc32(f"{seed}.{role}.{layer}".encode()), matrix.experts or 1
                a = noise(start, (experts, rank, matrix.inputs)) / math.isqrt(matrix.inputs)
                b = noise(start + 1, (experts, matrix.outputs, rank)) / 16
                factors[layer, role] = Factors(a.astype(np.float16), b.astype(np.float16))
    return Adapter(factors)


def synthetic_pixels(seed: int, height: int, width: int) -> np.ndarray:
    return (noise(seed, (height, width, 3)) * 128 + 128).astype(np.uint8)


class _MemoryFile:
    """A `TableFile` that needs no writable disk."""

    path = Path("synthetic table")

    def __init__(self, data: bytes) -> None:
        # Pythons that were built for an old glibc lack os.memfd_create.
        self.descriptor = ctypes.CDLL(None).memfd_create(b"cpuinfer-table", _MFD_CLOEXEC)
        weakref.finalize(self, os.close, self.descriptor)
        with open(self.descriptor, "wb", closefd=False) as file:
            file.write(data)

    def check(self) -> None:
        """Nothing else can write to it."""


class SyntheticTensors:
    """The `Tensors` of any model; quantised, given their `code` or their `kind` of blocks."""

    def __init__(self, spec: ModelSpec, code: Any = None) -> None:
        self._spec, self._code = spec, code

    def matrix(self, role: str, layer: int | None = None, expert: int | None = None) -> AnyMatrix:
        name = f"{role.removeprefix('expert_')}.{layer}.{expert}"
        matrix = self._spec.tensors(layer)[role]
        assert isinstance(matrix, MatrixSpec)
        shape = (matrix.outputs, matrix.inputs)
        format = BLOCK_FORMATS.get(self._code)
        if format and matrix.inputs % format.block.inputs == 0:
            blocks = random_blocks(zlib.crc32(name.encode()), shape, format)
            return BlockMatrix(name, shape, format.name, lambda start, stop: blocks[start:stop])
        values = noise(zlib.crc32(name.encode()), shape) / 4
        if format or not self._code:
            return Matrix(name, shape, values.dtype, lambda start, stop: values[start:stop])
        # The mask keeps fp8 codes small and finite.
        mask, middle, unit = {
            "int4": (15, 8, 1 / 32),
            "int8": (255, 128, 1 / 512),
            "fp8": (0xBF, 0, 1 / 4),
        }[self._code]
        codes = (values * 512 + 128).astype(np.uint8) & mask
        scales = (1 + values[:, ::_GROUP]) * np.float32(unit)
        parts = (codes, scales, scales * -middle)
        return QuantizedMatrix(
            name, shape, self._code, _GROUP, lambda a, b: Codes(*(part[a:b] for part in parts))
        )

    def array(self, role: str, layer: int | None = None) -> np.ndarray:
        array = self._spec.tensors(layer)[role]
        assert isinstance(array, ArraySpec)
        shape = tuple(_ANY_ROWS if size < 0 else size for size in array.shape)
        values = 1 + noise(zlib.crc32(f"{role}.{layer}".encode()), shape) / 4
        return (values * _ANY_ROWS / 4).astype(np.int64) if array.integers else values

    def disk_table(self, role: str, layer: int | None = None) -> DiskTable:
        values = self.array(role, layer)
        part = TablePart(_MemoryFile(values.tobytes()), 0, len(values))
        return DiskTable([part], values.dtype, values.shape[1])

    def bias(self, role: str, layer: int | None = None) -> np.ndarray:
        tensor = self._spec.tensors(layer)[role]
        shape = tensor.shape[:1] if isinstance(tensor, ArraySpec) else tensor.bias_shape
        return noise(zlib.crc32(f"{role}.{layer}.bias".encode()), shape) / 4
