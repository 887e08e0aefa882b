"""Tables of which a token reads a row, in the type and the place in which a file has them."""

import numpy as np

from cpuinfer.kernels.layout import LANES, Element
from cpuinfer.kernels.simd.native import Bytes, Floats, Struct, as_bytes, helper
from cpuinfer.kernels.simd.vectors import load_bf16, load_fp16, store

_FP32, _FP16 = int(Element.FP32), int(Element.FP16)
_ELEMENTS = {"float32": Element.FP32, "float16": Element.FP16, "bfloat16": Element.BF16}


class Lookup(Struct):
    data: Bytes
    width: int
    element: int


def make_lookup(table: np.ndarray) -> Lookup:
    return Lookup(data=table, width=table.shape[1], element=_ELEMENTS[table.dtype.name])


@helper
def read_row(table: Lookup, index: int, out: Floats) -> None:
    """Write a row to `out`, which has room for whole vectors. Nothing beyond the row is read."""
    size = table.width * (4 if table.element == _FP32 else 2)
    source, target = table.data + index * size, as_bytes(out)
    for byte in range(size):
        target[byte] = source[byte]
    if table.element != _FP32:  # Backwards, so that a vector overwrites only what has been read.
        for k in range((table.width - 1) // LANES * LANES, -1, -LANES):
            store(out, k, load_fp16(out, k) if table.element == _FP16 else load_bf16(out, k))
