"""A checkpoint's tensors by the role they play, whatever their names and layout on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

# Only "gate" may be absent; "head" is not asked of a tied model, nor "router" without experts.
MatrixRole = Literal["embedding", "head", "q", "k", "v", "o", "gate", "up", "down", "router"]
NormRole = Literal[
    "attention_norm",  # Before attention.
    "attention_output_norm",  # After it, before the residual is added. Optional.
    "mlp_norm",
    "mlp_output_norm",  # Optional.
    "q_norm",  # [head_size], before RoPE. Optional.
    "k_norm",  # Optional.
    "final_norm",
]


@dataclass(frozen=True)
class Matrix:
    """[outputs, inputs] of float32, float16 or bfloat16, read a few rows at a time."""

    name: str  # As in the file, for messages.
    shape: tuple[int, int]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]  # Rows start:stop, with any strides.


class Codes(NamedTuple):
    """Rows of a quantised matrix: weight = code * scale + offset, by group of inputs."""

    codes: np.ndarray  # uint8 [rows, inputs]: unsigned integers, or the bytes of float8_e4m3fn
    scales: np.ndarray  # float32 [rows, ceil(inputs / group)]
    offsets: np.ndarray  # float32, as scales


@dataclass(frozen=True)
class QuantizedMatrix:
    name: str
    shape: tuple[int, int]
    code: Literal["int4", "int8", "fp8"]
    group: int  # A multiple of 16, or all the inputs.
    read: Callable[[int, int], Codes]


class Tensors(Protocol):
    """Shapes are checked against the spec. `layer` is None for tensors outside the layers."""

    def matrix(
        self, role: MatrixRole, layer: int | None = None, expert: int | None = None
    ) -> Matrix | QuantizedMatrix | None: ...

    def norm(self, role: NormRole, layer: int | None = None) -> np.ndarray | None:
        """A norm's weight: finite float32, without the spec's `norm_offset`."""

    def bias(self, role: MatrixRole | NormRole, layer: int | None = None) -> np.ndarray | None:
        """A matrix's or a norm's bias: finite float32."""

    def positions(self) -> np.ndarray | None:
        """Learned position embeddings: finite float32 [context, hidden_size]."""
