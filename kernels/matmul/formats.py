"""Weight formats: where a matrix's bits lie, and what its activations are rounded to.

A matrix is panels of 16 outputs. A plain panel is lines. A grouped panel is, for each group of
inputs, lines of codes, then 16 scales and 16 offsets: a weight is `code * scale + offset`. A line
has `fields` consecutive inputs of each output. Ragged sizes are padded with zeros.
"""

from dataclasses import dataclass
from enum import Enum
from typing import ClassVar

import numpy as np
from llvmlite import ir
from numba import types

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.simd import vectors
from cpuinfer.kernels.simd.native import I16, I32, I64, Bytes, helper, primitive
from cpuinfer.kernels.simd.vectors import (
    FLOATS16,
    INTS16,
    VECTOR,
    Builder,
    Value,
    Vector,
    constant,
    fma,
    load_fp16,
    magnitude,
    nearest_bf16,
    select,
    store_bf16,
    store_fp16,
)

_HALVES = ir.VectorType(I16, 2 * LANES)


class Precision(Enum):
    """The type that a product rounds its activations to."""

    FP32 = "fp32"
    BF16 = "bf16"
    INT16 = "int16"
    INT8 = "int8"

    @property
    def peak(self) -> int:
        """The integer that a group's largest input becomes; 0 for floats."""
        return {Precision.INT16: 2**14, Precision.INT8: 127}.get(self, 0)


@dataclass(frozen=True)
class Format:
    """A weight format. Its methods that take a builder emit the code that reads a panel."""

    name: str
    code: Element
    precision: Precision = Precision.FP32
    fields: int = 1  # Integer codes fill a 32-bit word from its lowest bits, bf16 from its highest.
    groups: tuple[int, ...] = ()  # The sizes that a matrix's groups may have, the best first.
    scale: Element = Element.FP16  # The type of scales and offsets.
    rotated: bool = False  # See `rotation.py`.
    zero: int = 0  # The zero point, which tiles subtract from each code.

    in_blocks: ClassVar[bool] = False  # Whether it is GGUF's blocks: see `gguf/formats.py`.

    @property
    def block_groups(self) -> int:
        """The number of groups in a GGUF block. A product cannot stop between them."""
        return 1

    @property
    def largest(self) -> int:
        """The largest of the unsigned integers that codes stand for."""
        return (1 << self.code.bits) - 1

    @property
    def line_bytes(self) -> int:
        return LANES * self.fields * self.code.bits // 8

    @property
    def scales_bytes(self) -> int:
        """The size of the scales and offsets that follow a group's codes."""
        return 2 * LANES * self.scale.bits // 8

    def code_bytes(self, inputs: int) -> int:
        return -(-inputs // self.fields) * self.line_bytes

    def panel_bytes(self, inputs: int, group: int) -> int:
        if not group:
            return self.code_bytes(inputs)
        return -(-inputs // group) * (self.code_bytes(group) + self.scales_bytes)

    def group_for(self, inputs: int) -> int:
        """Return the best of the group sizes that need the least padding; 0 if plain."""
        return min(self.groups, key=lambda group: -inputs % group, default=0)

    def line(self, builder: Builder, pointer: Value) -> Value:
        if self.fields == 1:
            return vectors.read(builder, self.code, pointer, I64(0))
        return builder.load(builder.bitcast(pointer, INTS16.as_pointer()), align=1)

    def floats(self, builder: Builder, line: Value, field: int) -> Value:
        """Return one input's codes from a line, as floats that are `float_factor` too large."""
        bits = self.code.bits
        if self.fields == 1:
            return vectors.widen(builder, self.code, line)
        if self.code == Element.BF16:
            moved = builder.shl(line, constant(INTS16, bits * field))
            return builder.bitcast(builder.and_(moved, constant(INTS16, -1 << bits)), FLOATS16)
        if field == self.fields - 1:
            return builder.sitofp(builder.lshr(line, constant(INTS16, 32 - bits)), FLOATS16)
        mask = constant(INTS16, self.largest << field * bits)
        return builder.sitofp(builder.and_(line, mask), FLOATS16)

    def float_factor(self, field: int) -> int:
        """Return the factor in `floats`, which masks codes in place, but shifts the top one."""
        masked = self.code != Element.BF16 and field < self.fields - 1
        return 1 << field * self.code.bits if masked else 1

    def integers(self, builder: Builder, line: Value, term: int, terms: int) -> Value:
        """Return a line's codes as one term, or as two: the even fields, then the odd ones."""
        if terms == 1:
            return line
        bits = self.code.bits
        halves = builder.lshr(builder.bitcast(line, _HALVES), _HALVES([term * bits] * 2 * LANES))
        mask = sum((1 << bits) - 1 << place for place in range(0, 32, 2 * bits))
        return builder.and_(builder.bitcast(halves, INTS16), constant(INTS16, mask))

    def scales(self, builder: Builder, end: Value) -> tuple[Value, Value]:
        """Load the scales and offsets of the group whose codes end at `end`."""
        scale, offset = (
            vectors.widen(builder, self.scale, vectors.read(builder, self.scale, end, I64(index)))
            for index in (0, LANES)
        )
        return scale, offset

    def pack(
        self, codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray, out: np.ndarray
    ) -> None:
        """Lay out codes [16 * panels, groups * group] and fp32 scales and offsets [.., groups]."""
        panels, groups = len(codes) // LANES, scales.shape[1]
        if self.code == Element.UINT4:
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        if self.code == Element.FP8:
            scales = scales * np.float32(256)
        word = np.uint8 if self.fields == 1 else np.uint32
        lines = np.ascontiguousarray(codes).view(word).reshape(panels, LANES, groups, -1)
        starts, ends = np.split(out.reshape(panels, groups, -1), [-self.scales_bytes], axis=2)
        starts.view(word).reshape(panels, groups, -1, LANES)[:] = lines.transpose(0, 2, 3, 1)
        for place, values in zip(np.split(ends, 2, axis=2), (scales, offsets), strict=True):
            place.view(np.float32)[:] = values.reshape(panels, LANES, groups).transpose(0, 2, 1)


def _given(name: str, code: Element, fields: int, precision: Precision = Precision.FP32) -> Format:
    """Make a format whose codes and scales are given by a ready-made quantised checkpoint."""
    return Format(f"given-{name}", code, precision, fields, (128, 64, 32, 16), Element.FP32)


# A format's formula never changes once it is released. A group's integer sum fits 31 bits.
FORMATS = {
    format.name: format
    for format in (
        Format("fp16", Element.FP16),
        Format("bf16", Element.BF16),
        Format("w16a16", Element.BF16, Precision.BF16),
        Format("int8", Element.UINT8, Precision.INT16, 4, (64,)),
        Format("int4", Element.UINT4, Precision.INT8, 8, (32,)),
        Format("w8a8", Element.UINT8, Precision.INT8, 4, (256, 320, 192, 128, 64), rotated=True),
        _given("int8", Element.UINT8, 4),
        _given("int4", Element.UINT4, 8),
        _given("fp8", Element.FP8, 1),
        _given("int8-a8", Element.UINT8, 4, Precision.INT8),
        _given("int4-a8", Element.UINT4, 8, Precision.INT8),
    )
}


@primitive(VECTOR, VECTOR)
def flushed_bf16(builder: Builder, x: Value) -> Value:
    """Round to the nearest bf16, or to zero below 2**-50. A NaN or an infinity gives a NaN.

    No sum of products of these is subnormal, so an instruction that drops subnormals drops nothing.
    """
    tiny = builder.fcmp_ordered("<", magnitude(builder, x), constant(FLOATS16, 2.0**-50))
    zero = FLOATS16(None)
    return fma(builder, x, zero, select(builder, tiny, zero, nearest_bf16(builder, x)))


# The packing kernels fill a zeroed panel through these.


@helper
def put_bf16(panel: Bytes, k: int, x: Vector, fields: int) -> None:
    """Store the weights of input k, which x holds rounded to bf16."""
    if fields == 1:
        store_bf16(panel, k * LANES, x)
    else:
        _put_paired(panel, k, x)


@primitive(types.void, None, types.int64, VECTOR)
def _put_paired(builder: Builder, panel: Value, k: Value, x: Value) -> None:
    top = builder.lshr(builder.bitcast(x, INTS16), constant(INTS16, 16))
    _merge(builder, panel, builder.mul(builder.xor(k, I64(1)), I64(16)), top)


@primitive(types.void, None, types.int64, VECTOR, types.int64)
def put_code(builder: Builder, codes: Value, k: Value, x: Value, bits: Value) -> None:
    """Store the codes of input k, which x holds as whole numbers."""
    _merge(builder, codes, builder.mul(k, bits), builder.fptosi(x, INTS16))


@helper
def put_scales(end: Bytes, scale: Vector, offset: Vector) -> tuple[Vector, Vector]:
    """Store a group's scales and offsets in fp16, and return them so rounded."""
    store_fp16(end, 0, scale)
    store_fp16(end, LANES, offset)
    return load_fp16(end, 0), load_fp16(end, LANES)


def _merge(builder: Builder, lines: Value, bit: Value, field: Value) -> None:
    """OR a field into each output's words, from this bit on."""
    line = builder.gep(builder.bitcast(lines, INTS16.as_pointer()), [builder.udiv(bit, I64(32))])
    shift = vectors.splat(builder, builder.trunc(builder.urem(bit, I64(32)), I32))
    builder.store(builder.or_(builder.load(line, align=1), builder.shl(field, shift)), line, 1)
