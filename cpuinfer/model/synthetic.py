"""Weights made from integer arithmetic, equal on every machine."""

import hashlib
import math
import zlib
from typing import Literal

import numpy as np

from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.tensors import Codes, Matrix, MatrixRole, NormRole, QuantizedMatrix

_GROUP = 64


def noise(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """Multiples of 1/128 in [-1, 1), which fp16 and bf16 both hold exactly."""
    data = hashlib.shake_128(str(seed).encode()).digest(math.prod(shape))
    return np.frombuffer(data, np.int8).reshape(shape).astype(np.float32) / 128


class SyntheticTensors:
    """The `Tensors` of a gated decoder without biases; with `code`, a quantised one."""

    def __init__(self, spec: ModelSpec, code: Literal["int4", "int8", "fp8"] | None = None) -> None:
        self._spec, self._code = spec, code

    def matrix(
        self, role: MatrixRole, layer: int | None = None, expert: int | None = None
    ) -> Matrix | QuantizedMatrix:
        name = f"{role}.{layer}.{expert}"
        shape = self._shape(role, layer or 0)
        values = noise(zlib.crc32(name.encode()), shape) / 4
        if not self._code:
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

    def norm(self, role: NormRole, layer: int | None = None) -> np.ndarray | None:
        if role not in ("attention_norm", "mlp_norm", "final_norm"):
            return None
        return 1 + noise(zlib.crc32(f"{role}.{layer}".encode()), (self._spec.hidden_size,)) / 4

    def bias(self, role: MatrixRole | NormRole, layer: int | None = None) -> None:
        return None

    def positions(self) -> None:
        return None

    def _shape(self, role: MatrixRole, layer: int) -> tuple[int, int]:
        spec = self._spec
        hidden, mlp, experts = (
            spec.hidden_size,
            spec.layers[layer].mlp_size,
            spec.layers[layer].experts,
        )
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        return {
            "embedding": (spec.vocab_size, hidden),
            "head": (spec.vocab_size, hidden),
            "q": (queries, hidden),
            "k": (keys, hidden),
            "v": (keys, hidden),
            "o": (hidden, queries),
            "gate": (mlp, hidden),
            "up": (mlp, hidden),
            "down": (hidden, mlp),
            "router": (experts.count if experts else 0, hidden),
        }[role]
