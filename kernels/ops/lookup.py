"""Tables of which a token reads a row, in the type and the place in which files have them."""

from collections.abc import Sequence

import numpy as np

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.matmul.block_rows import Decoder, decode, decoder
from cpuinfer.kernels.simd.native import (
    Bytes,
    Floats,
    Longs,
    Null,
    Struct,
    as_bytes,
    helper,
    present,
)
from cpuinfer.kernels.simd.vectors import load_bf16, load_fp16, store

_FP32, _FP16, _FP8 = int(Element.FP32), int(Element.FP16), int(Element.FP8)
_ELEMENTS = {
    "float32": Element.FP32,
    "float16": Element.FP16,
    "bfloat16": Element.BF16,
    "float8_e4m3fn": Element.FP8,
}


class Lookup(Struct):
    data: Bytes  # The first part.
    starts: Longs  # Of each part, in bytes from `data`.
    rows: int
    part_rows: int
    row_bytes: int
    width: int
    element: int
    values: Floats  # Of the 256 codes, if it is FP8.
    blocks: Decoder  # If it has one of GGUF's types.


def make_lookup(parts: Sequence[np.ndarray], scale: float) -> Lookup:
    """All parts but the last are equally long. `scale` multiplies FP8 codes."""
    first, codes = parts[0], np.arange(256, dtype=np.uint8)
    blocks = decoder(first.dtype.names[0]) if first.dtype.names else Null
    table = Lookup(
        data=first,
        starts=np.array([part.ctypes.data - first.ctypes.data for part in parts], np.int64),
        rows=sum(map(len, parts)),
        part_rows=len(first),
        row_bytes=first.shape[1] * first.itemsize,
        width=first.shape[1] * (blocks.inputs if blocks else 1),
        element=Element.UINT8 if blocks else _ELEMENTS[first.dtype.name],
        values=codes.view(first.dtype).astype(np.float32) * scale if first.itemsize == 1 else None,
        blocks=blocks,
    )
    vars(table)["parts"] = parts  # They stay mapped for as long as it lives.
    return table


@helper
def read_row(table: Lookup, index: int, out: Floats) -> None:
    """Write a row to `out`, which has room for whole vectors. Nothing beyond the row is read."""
    part, rest = divmod(index, table.part_rows)
    source, target = table.data + (table.starts[part] + rest * table.row_bytes), as_bytes(out)
    if present(table.blocks):
        decode(table.blocks, source, table.width, out)
        return
    if table.element == _FP8:
        for k in range(table.width):
            out[k] = table.values[source[k]]
        return
    for byte in range(table.row_bytes):
        target[byte] = source[byte]
    if table.element != _FP32:  # Backwards, so that a vector overwrites only what has been read.
        for k in range((table.width - 1) // LANES * LANES, -1, -LANES):
            store(out, k, load_fp16(out, k) if table.element == _FP16 else load_bf16(out, k))
