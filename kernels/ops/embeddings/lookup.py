"""Tables of which a token reads a row, in the type and the place in which files have them.

Rows are read with pread, since touching a mapping of a file that has shrunk ends in SIGBUS.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numba import types

from cpuinfer.kernels.layout import LANES, Element, padded
from cpuinfer.kernels.matmul.gguf.dequantize import Dequantizer, dequantize_blocks, make_dequantizer
from cpuinfer.kernels.simd.native import (
    BYTES,
    I32,
    I64,
    Bytes,
    Floats,
    Longs,
    Null,
    Struct,
    as_bytes,
    call_named,
    helper,
    present,
    primitive,
)
from cpuinfer.kernels.simd.vectors import Builder, Value, load_bf16, load_fp16, store

_FP32, _FP16, _FP8 = int(Element.FP32), int(Element.FP16), int(Element.FP8)
_READ_ATTEMPTS = 3  # A signal can interrupt a read from a network file system.
_ELEMENTS = {
    "float32": Element.FP32,
    "float16": Element.FP16,
    "bfloat16": Element.BF16,
    "float8_e4m3fn": Element.FP8,
}


class Lookup(Struct):
    descriptors: Longs  # Of each part's file.
    offsets: Longs  # Of each part in its file.
    failed: Longs  # Set for a part of which a row could not be read.
    rows: int
    part_rows: int
    row_bytes: int
    width: int
    element: int
    values: Floats  # Of the 256 codes, if it is FP8.
    blocks: Dequantizer  # If it has one of GGUF's types.

    def scratch_bytes(self) -> int:
        """Return the room that `read_row` needs."""
        return 4 * (padded(self.width) + LANES) + self.row_bytes


def make_lookup(
    parts: Sequence[tuple[int, int, int]], dtype: np.dtype, columns: int, scale: float
) -> Lookup:
    """Describe a table in parts: each a file descriptor, an offset and a number of rows.

    All parts but the last have the same number of rows. `scale` multiplies FP8 codes or blocks.
    """
    descriptors, offsets, rows = np.array(parts, np.int64).T.copy()
    for descriptor in set(descriptors.tolist()):
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    blocks = make_dequantizer(dtype.names[0], scale) if dtype.names else Null
    codes = np.arange(256, dtype=np.uint8)
    return Lookup(
        descriptors=descriptors,
        offsets=offsets,
        failed=np.zeros(len(parts), np.int64),
        rows=int(rows.sum()),
        part_rows=int(rows[0]),
        row_bytes=columns * dtype.itemsize,
        width=columns * (blocks.inputs if blocks else 1),
        element=Element.UINT8 if blocks else _ELEMENTS[dtype.name],
        values=codes.view(dtype).astype(np.float32) * scale if dtype.itemsize == 1 else None,
        blocks=blocks,
    )


@primitive(types.int64, types.int64, BYTES, types.int64, types.int64)
def _pread(builder: Builder, file: Value, out: Value, count: Value, offset: Value) -> Value:
    return call_named(builder, "pread", I64, builder.trunc(file, I32), out, count, offset)


@helper
def _read_bytes(table: Lookup, index: int, out: Bytes) -> None:
    part, rest = divmod(index, table.part_rows)
    offset, done, failures = table.offsets[part] + rest * table.row_bytes, 0, 0
    while done < table.row_bytes and failures < _READ_ATTEMPTS:
        count = _pread(table.descriptors[part], out + done, table.row_bytes - done, offset + done)
        if count > 0:
            done += count
        else:
            failures += 1
    if done < table.row_bytes:
        table.failed[part] = 1


@helper
def read_row(table: Lookup, index: int, out: Floats) -> None:
    """Writes a row to `out`, which has the table's `scratch_bytes`."""
    codes = as_bytes(out + (table.width + LANES))
    if present(table.blocks):
        _read_bytes(table, index, codes)
        dequantize_blocks(table.blocks, codes, table.width, out)
        return
    if table.element == _FP8:
        _read_bytes(table, index, codes)
        for k in range(table.width):
            out[k] = table.values[codes[k]]
        return
    _read_bytes(table, index, as_bytes(out))
    if table.element != _FP32:  # Backwards, so that a vector overwrites only what has been read.
        for k in range((table.width - 1) // LANES * LANES, -1, -LANES):
            store(out, k, load_fp16(out, k) if table.element == _FP16 else load_bf16(out, k))
