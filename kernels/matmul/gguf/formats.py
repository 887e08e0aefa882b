"""GGUF's quantised types. A matrix keeps the file's own bits, and takes just as many bytes.

A row is blocks of 32 or 256 inputs, and a block is groups that each have a scale. A panel has, for
each block, the blocks of its 16 rows, interleaved field by field: what lies at byte `at` of a block
lies at `16 * at`, for all 16 outputs. Codes are interleaved by 32-bit word, in which they hold the
same bits of four consecutive inputs.

A weight is `(code - zero) * scale`, or `code * scale + offset` in a type that has offsets.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.formats import Format
from cpuinfer.kernels.simd import target, vectors
from cpuinfer.kernels.simd.emit import by_register, cast, pick
from cpuinfer.kernels.simd.native import I8, I32, I64, call_named
from cpuinfer.kernels.simd.vectors import FLOATS16, INTS16, Builder, Value, constant

WORD_INPUTS = 4
_EACH_BYTE = 0x01010101
_SHUFFLES = {
    "avx512": "llvm.x86.avx512.pshuf.b.512",
    "avx2": "llvm.x86.avx2.pshuf.b",
    "neon": "llvm.aarch64.neon.tbl1.v16i8",
}


class Bits(NamedTuple):
    """A bit field: `width` bits from `shift` on in byte `at`, a number's bits from `to` on."""

    at: int
    shift: int
    width: int
    to: int = 0


class Scale(NamedTuple):
    """A group's scale: the fp16 at byte `at`, times the group's small integer, if it has one."""

    at: int
    integer: Callable[[int], list[Bits]] | None = None  # By group.
    less: int = 0  # Subtracted from the integer.
    signed: bool = False  # The integer is a whole byte in two's complement.
    negated: bool = False


class PowerScale(NamedTuple):
    """A scale of 2 ** (e - 128), for the byte e at `at`. An e of 0 means 0, and 255 NaN."""

    at: int


class BlockLayout(NamedTuple):
    inputs: int
    bytes: int
    code: Callable[[int], list[Bits]]  # By input.
    scale: Scale | PowerScale
    offset: Scale | None = None
    values: tuple[int, ...] = ()  # If any, what the 16 codes stand for, less `zero`.
    recode: Callable[[np.ndarray], None] | None = None  # Changes [blocks, panel bytes] in place.


@dataclass(frozen=True, kw_only=True)
class BlockFormat(Format):
    """The format of a GGUF type. Tiles see its codes as whole bytes, four inputs to a lane."""

    block: BlockLayout

    in_blocks = True

    @property
    def largest(self) -> int:
        if self.block.values:
            return max(self.block.values) + self.zero
        return (1 << sum(bits.width for bits in self.block.code(0))) - 1

    @property
    def block_groups(self) -> int:
        return self.block.inputs // self.groups[0]

    def panel_bytes(self, inputs: int, group: int) -> int:
        return inputs // self.block.inputs * self.block.bytes * LANES

    def codes(self, builder: Builder, block: Value, k: int) -> Value:
        """Load the codes of inputs k to k + 3 of a panel's block."""

        def word(at: int) -> Value:
            return self.line(builder, _field(builder, block, at))

        codes = _assembled(builder, word, self.block.code(k), _EACH_BYTE)
        if self.block.values:
            return _looked_up(builder, codes, [value + self.zero for value in self.block.values])
        return codes

    def group_scales(self, builder: Builder, block: Value, group: int) -> list[Value]:
        """Load a group's scale, and its offset if it has one. Both are exact."""
        scales = filter(None, (self.block.scale, self.block.offset))
        return [_scale(builder, block, scale, group) for scale in scales]

    def read_lane(self, builder: Builder, block: Value, lane: Value, out: Value) -> None:
        """Write the weights that a panel's block has for one output."""
        word, floats = (ir.VectorType(kind, WORD_INPUTS) for kind in (I8, ir.FloatType()))

        def repeated(x: Value) -> Value:
            everywhere = vectors.splat(builder, builder.extract_element(x, lane))
            return pick(builder, everywhere, range(WORD_INPUTS))

        for k in range(0, self.block.inputs, WORD_INPUTS):
            if k % self.groups[0] == 0:
                scales = self.group_scales(builder, block, k // self.groups[0])
                scale, *offset = map(repeated, scales)
            codes = builder.extract_element(self.codes(builder, block, k), lane)
            x = builder.uitofp(builder.bitcast(codes, word), floats)
            if offset:  # The product is exact.
                x = builder.fadd(builder.fmul(x, scale), *offset)
            else:
                x = builder.fmul(builder.fsub(x, floats([self.zero] * WORD_INPUTS)), scale)
            builder.store(x, builder.bitcast(builder.gep(out, [I64(k)]), floats.as_pointer()), 1)

    def is_finite(self, blocks: np.ndarray) -> bool:
        """Say whether all scales are finite. `blocks` are [.., a block's bytes], as in the file."""
        if isinstance(self.block.scale, PowerScale):
            return not (blocks[..., self.block.scale.at] == 255).any()
        high_bytes = [scale.at + 1 for scale in (self.block.scale, self.block.offset) if scale]
        return not any((blocks[..., at] & 0x7C == 0x7C).any() for at in high_bytes)

    def interleave(self, blocks: np.ndarray, out: np.ndarray) -> None:
        """Pack the file's [16 * panels, blocks, a block's bytes] into [panels, bytes]."""
        source = blocks.reshape(len(out), LANES, *blocks.shape[1:])
        panels = out.reshape(len(out), blocks.shape[1], -1)
        for start, stop, unit in self._fields():
            field = panels[..., LANES * start : LANES * stop].view(unit)
            values = source[..., start:stop].view(unit).transpose(0, 2, 3, 1)
            field.reshape(values.shape)[:] = values
        if self.block.recode:
            self.block.recode(panels)

    def _fields(self) -> Iterator[tuple[int, int, str]]:
        """Yield runs of a block's bytes, with the type that they are interleaved by."""
        block, start = self.block, 0
        units = ["u1"] * block.bytes
        for scale in (block.scale, block.offset):
            if isinstance(scale, Scale):
                units[scale.at : scale.at + 2] = ["u2"] * 2
        for k in range(0, block.inputs, WORD_INPUTS):
            for bits in block.code(k):
                units[bits.at : bits.at + 4] = ["u4"] * 4
        for unit, run in groupby(units):
            stop = start + len(list(run))
            yield start, stop, unit
            start = stop


def _field(builder: Builder, block: Value, at: int) -> Value:
    return builder.gep(block, [I64(LANES * at)])


def _assembled(
    builder: Builder, read: Callable[[int], Value], pieces: list[Bits], repeat: int = 1
) -> Value:
    """Join bit fields into a number in each lane, or in each byte that `repeat` marks."""

    def placed(bits: Bits) -> Value:
        move = builder.lshr if bits.shift > bits.to else builder.shl
        moved = move(read(bits.at), constant(INTS16, abs(bits.shift - bits.to)))
        return builder.and_(moved, constant(INTS16, ((1 << bits.width) - 1 << bits.to) * repeat))

    return reduce(builder.or_, map(placed, pieces))


def _scale(builder: Builder, block: Value, scale: Scale | PowerScale, group: int) -> Value:
    def byte(at: int) -> Value:
        stored = vectors.read(builder, Element.INT8, _field(builder, block, at), I64(0))
        signed = isinstance(scale, Scale) and scale.signed
        return (builder.sext if signed else builder.zext)(stored, INTS16)

    if isinstance(scale, PowerScale):
        double = builder.bitcast(builder.shl(byte(scale.at), constant(INTS16, 23)), FLOATS16)
        return builder.fmul(double, constant(FLOATS16, 0.5))
    half = vectors.read(builder, Element.FP16, _field(builder, block, scale.at), I64(0))
    value = vectors.widen(builder, Element.FP16, half)
    if scale.integer:
        pieces = scale.integer(group)
        integer = byte(pieces[0].at) if scale.signed else _assembled(builder, byte, pieces)
        integer = builder.sub(integer, constant(INTS16, scale.less))
        value = builder.fmul(value, builder.sitofp(integer, FLOATS16))
    return builder.fneg(value) if scale.negated else value


def _looked_up(builder: Builder, codes: Value, values: list[int]) -> Value:
    instruction_set = target.instruction_set_of(builder.module)

    def shuffle(indices: Value) -> Value:
        table = ir.Constant(indices.type, values * (indices.type.count // len(values)))
        return call_named(builder, _SHUFFLES[instruction_set], indices.type, table, indices)

    bits = target.REGISTER_BITS[instruction_set]
    return cast(builder, by_register(builder, bits, shuffle, cast(builder, codes, I8)), I32)
