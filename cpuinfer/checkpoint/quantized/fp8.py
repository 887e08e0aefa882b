"""`quant_method: fp8`: weight = code * scale, with a scale for each block or for the whole tensor.

weight            float8_e4m3fn [outputs, inputs]
weight_scale_inv  [row blocks, groups], or a single number. Despite its name, it multiplies.
                  A float, or a power of two as its exponent plus 127 in a byte (UE8M0)
"""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.stored import FLOATS, TensorFiles
from cpuinfer.checkpoint.quantized.packing import (
    FP8,
    UNUSED_ACTIVATION_SCALES,
    as_matrix,
    ceil_div,
    fp8_codes,
    read_block,
    with_zero_points,
)
from cpuinfer.model.weights.tensors import Codes, QuantizedMatrix

_UE8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
# After a module's name: as transformers, its stacks of experts, vLLM, DeepSeek and Mistral save it.
_SCALES = (".weight_scale_inv", "_scale_inv", ".weight_scale", ".scale", ".qscale_weight")


@dataclass(frozen=True)
class Fp8:
    block: tuple[int, int] | None  # How many outputs share a scale, and how many inputs.
    names = ("fp8",)
    notices = (UNUSED_ACTIVATION_SCALES,)

    @classmethod
    def read(cls, config: ConfigFields) -> "Fp8":
        config.choice("fmt", "e4m3", "float8_e4m3fn", default="e4m3")
        config.choice("scale_fmt", "float", "ue8m0", default="float")
        config.choice("expert_dtype", "fp8", default="fp8")
        config = config.with_defaults({"weight_block_size": [128, 128]})
        by_block = config.get("weight_block_size") is not None
        return cls(read_block(config, "weight_block_size") if by_block else None)

    def __str__(self) -> str:
        return "fp8 block={}x{}".format(*self.block) if self.block else "fp8 by tensor"

    def matrix(
        self, store: TensorFiles, module: str, shape: tuple[int, int]
    ) -> QuantizedMatrix | None:
        """Finds a weight. Its type shows whether it was quantised, whatever the config lists."""
        if store.weight(module).dtype in FLOATS.values():
            return None
        codes = store.weight(module).expect(shape, FP8)
        suffix = next((suffix for suffix in _SCALES if module + suffix in store), _SCALES[0])
        scales = as_matrix(store[module + suffix])
        if scales.dtype == np.uint8:
            scales = replace(scales, dtype=_UE8M0)
        outputs, inputs = shape
        rows, group = shape
        if scales.shape[1::2] == (1, 1):  # ModelOpt's blocks: [row blocks, 1, groups, 1].
            scales = replace(scales, shape=scales.shape[::2])
        if scales.shape in ((outputs,), (outputs, 1)):  # A scale for each output.
            scales = replace(scales, shape=(outputs, 1))
            rows = 1
        elif self.block and scales.shape != (1, 1):
            rows, group = self.block
        elif scales.shape == (2, 1):  # Gate and up in one tensor have a scale each.
            rows = ceil_div(outputs, 2)
        scales.expect((ceil_div(outputs, rows), ceil_div(inputs, group)), *FLOATS.values(), _UE8M0)

        def read(start: int, stop: int) -> Codes:
            grid = scales.rows(start // rows, ceil_div(stop, rows)).astype(np.float32)
            each_row = grid[np.arange(start, stop) // rows - start // rows]
            return with_zero_points(fp8_codes(codes, start, stop), each_row, 0, scales)

        return QuantizedMatrix(codes.name, shape, "fp8", min(group, inputs), read)
