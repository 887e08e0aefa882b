"""GGUF's quantised types. A matrix keeps the file's own bits, and takes just as many bytes.

A row is blocks of 32 to 256 inputs, and a block is groups that each have a scale. A panel has, for
each block, the blocks of its 16 rows, interleaved field by field: what lies at byte `at` of a block
lies at `16 * at`, for all 16 outputs. Codes are interleaved by 32-bit word, in which they hold the
same bits of four consecutive inputs; so are signs that have a bit each. The rest goes byte by byte.

A weight is `(code - zero) * scale`, or `code * scale + offset` in a type that has offsets. In NVFP4
the tensor has a scale too. Each row carries it as its *row scale*, so that rows of any tensors can
share a matrix, and a panel ends with the 16 of them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby

import numpy as np
from llvmlite import ir

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.formats import Format
from cpuinfer.kernels.matmul.gguf.fields import WORD_INPUTS, BlockLayout, Codebook, Scale
from cpuinfer.kernels.matmul.gguf.lookup import pair_codes, pair_inputs
from cpuinfer.kernels.matmul.gguf.unpack import block_scale, group_scale, looked_up, word_codes
from cpuinfer.kernels.simd import vectors
from cpuinfer.kernels.simd.emit import pick
from cpuinfer.kernels.simd.native import I8, I64
from cpuinfer.kernels.simd.vectors import Builder, Value


@dataclass(frozen=True, kw_only=True)
class BlockFormat(Format):
    """The format of a GGUF type. Tiles see its codes as whole bytes, four inputs to a lane."""

    block: BlockLayout

    in_blocks = True

    @property
    def largest(self) -> int:
        if self.block.values or isinstance(self.block.code, Codebook):
            return max(self.block.values) + self.zero
        return sum(bits.mask for bits in self.block.code(0))

    @property
    def block_groups(self) -> int:
        return self.block.inputs // self.groups[0]

    @property
    def row_scale_bytes(self) -> int:
        return 4 if self.block.row_scale else 0

    def panel_bytes(self, inputs: int, group: int) -> int:
        return (inputs // self.block.inputs * self.block.bytes + self.row_scale_bytes) * LANES

    def code_reader(self, builder: Builder, block: Value) -> Callable[[int], Value]:
        """Return a function of k that loads the codes of inputs k to k + 3 of a panel's block."""
        code, values = self.block.code, self.block.values
        pairs = cache(pair_codes)

        def codes(k: int) -> Value:
            if isinstance(code, Codebook):
                pair, rest = divmod(k, pair_inputs(code))
                word = pairs(builder, block, code, pair)[rest // WORD_INPUTS]
            else:
                word = word_codes(builder, block, code(k))
            return looked_up(builder, word, [v + self.zero for v in values]) if values else word

        return codes

    def scale_reader(self, builder: Builder, block: Value) -> Callable[[int], list[Value]]:
        """Return a function that loads a group's scale, and any offset. Both are exact."""
        shared = cache(partial(block_scale, builder, block))
        scales = list(filter(None, (self.block.scale, self.block.offset)))
        return lambda group: [group_scale(builder, block, s, group, shared) for s in scales]

    def read_lane(self, builder: Builder, block: Value, lane: Value, out: Value) -> None:
        """Write the weights that a panel's block has for one output, without any row scale."""
        word, floats = (ir.VectorType(kind, WORD_INPUTS) for kind in (I8, ir.FloatType()))
        read_codes, read_scales = (
            self.code_reader(builder, block),
            self.scale_reader(builder, block),
        )

        def repeated(x: Value) -> Value:
            everywhere = vectors.splat(builder, builder.extract_element(x, lane))
            return pick(builder, everywhere, range(WORD_INPUTS))

        for k in range(0, self.block.inputs, WORD_INPUTS):
            if k % self.groups[0] == 0:
                scale, *offset = map(repeated, read_scales(k // self.groups[0]))
            codes = builder.extract_element(read_codes(k), lane)
            x = builder.uitofp(builder.bitcast(codes, word), floats)
            if offset:  # The product is exact.
                x = builder.fadd(builder.fmul(x, scale), *offset)
            else:
                x = builder.fmul(builder.fsub(x, floats([self.zero] * WORD_INPUTS)), scale)
            builder.store(x, builder.bitcast(builder.gep(out, [I64(k)]), floats.as_pointer()), 1)

    def split(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """View rows of bytes as [rows, blocks, a block's bytes], and [rows, 0 or 1] row scales."""
        blocks, scales = np.split(rows, [rows.shape[1] - self.row_scale_bytes], axis=1)
        return blocks.reshape(len(rows), -1, self.block.bytes), scales.copy().view(np.float32)

    def is_finite(self, rows: np.ndarray) -> bool:
        """Say whether all scales in these rows of bytes are finite."""
        blocks, row_scales = self.split(rows)
        scales = filter(None, (self.block.scale, self.block.offset))
        return all(s.is_finite(blocks) for s in scales) and bool(np.isfinite(row_scales).all())

    def interleave(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Pack [16 * panels, bytes of a row] into [panels, bytes]."""
        blocks, row_scales = self.split(rows)
        source = blocks.reshape(len(out), LANES, *blocks.shape[1:])
        panels, ends = np.split(out, [LANES * blocks[0].size], axis=1)
        ends[:] = row_scales.view(np.uint8).reshape(ends.shape)
        panels = panels.reshape(len(out), blocks.shape[1], -1)
        for start, stop, unit in self._fields():
            field = panels[..., LANES * start : LANES * stop].view(unit)
            values = source[..., start:stop].view(unit).transpose(0, 2, 3, 1)
            field.reshape(values.shape)[:] = values
        if self.block.recode:
            self.block.recode(panels)

    def _fields(self) -> Iterator[tuple[int, int, str]]:
        """Yield runs of a block's bytes, with the type that they are interleaved by."""
        block = self.block
        units = ["u1"] * block.bytes
        for scale in (block.scale, block.offset):
            if isinstance(scale, Scale) and not scale.scattered:
                units[scale.at : scale.at + 2] = ["u2"] * 2
        if in_words := block.code.spread_signs if isinstance(block.code, Codebook) else block.code:
            for k in range(0, block.inputs, WORD_INPUTS):
                for bits in in_words(k):
                    units[bits.at : bits.at + 4] = ["u4"] * 4
        start = 0
        for unit, run in groupby(units):
            stop = start + len(list(run))
            yield start, stop, unit
            start = stop
