"""The weights of GGUF's types, as their makers define them."""

import gguf
import numpy as np

# Inputs a block, and what the codes stand for. `gguf` cannot read these; see ggml-quants.c.
_FEW_BITS = {"Q1_0": (128, [-1, 1]), "Q2_0": (64, [-1, 0, 1, 2]), "PQ2_0": (128, [-1, 0, 1, 2])}


def dequantized(kind, rows):
    """From a `BlockMatrix`'s rows, which in NVFP4 end with the tensor's scale."""
    if kind == "NVFP4":
        scales = rows[:, -4:].copy().view(np.float32)
        return gguf.dequantize(rows[:, :-4], gguf.GGMLQuantizationType.NVFP4) * scales
    if kind not in _FEW_BITS:
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])
    inputs, values = _FEW_BITS[kind]
    width = len(values) // 2
    blocks = rows.reshape(-1, 2 + inputs * width // 8)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").reshape(-1, inputs, width)
    weights = np.float32(values)[bits @ [1, 2][:width]] * blocks[:, :2].copy().view(np.float16)
    return weights.reshape(len(rows), -1)
