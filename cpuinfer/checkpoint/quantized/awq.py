"""AutoAWQ's GEMM layout: weight = (code - zero) * scale, with eight outputs to a word.

qweight  int32 [inputs, outputs / 8]
qzeros   int32 [groups, outputs / 8]
scales   float [groups, outputs]
"""

from dataclasses import dataclass

import numpy as np

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.stored import LEAST_COLUMNS, DiskArray, TensorFiles
from cpuinfer.checkpoint.quantized.packing import (
    WORD,
    ceil_div,
    describe_group,
    read_group,
    with_zero_points,
)
from cpuinfer.model.weights.tensors import Codes, QuantizedMatrix

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where in a word each of its eight outputs is.


@dataclass(frozen=True)
class Awq:
    group: int
    names = ("awq", "awq-marlin", "auto-awq")
    notices = ()

    @classmethod
    def read(cls, config: ConfigFields) -> "Awq":
        older = config.get("w_bit") is not None  # The keys of quant_config.json.
        config.choice("w_bit" if older else "bits", 4, default=4)
        for key in ("version", "format", "checkpoint_format"):
            if str(config.get(key, "gemm")).lower() != "gemm":
                raise config.unsupported(key, "supported: gemm")
        if config.get("backend") == "llm-awq":
            raise config.unsupported("backend")
        if not config.flag("zero_point", True):
            raise config.unsupported("zero_point")
        return cls(read_group(config, "q_group_size" if older else "group_size", 128))

    def __str__(self) -> str:
        return f"awq int4 group={describe_group(self.group)}"

    def matrix(
        self, store: TensorFiles, module: str, shape: tuple[int, int]
    ) -> QuantizedMatrix | None:
        if module + ".qweight" not in store:
            return None
        outputs, inputs = shape
        words = ceil_div(outputs, 8)
        groups = ceil_div(inputs, self.group)
        codes = store[module + ".qweight"].expect((inputs, words), WORD)
        zeros = store[module + ".qzeros"].expect((groups, words), WORD)
        scales = store[module + ".scales"].expect((groups, outputs))

        def read(start: int, stop: int) -> Codes:
            return with_zero_points(
                _outputs(codes, start, stop),
                scales.transposed(start, stop),
                _outputs(zeros, start, stop),
                scales,
            )

        return QuantizedMatrix(
            codes.name, shape, "int4", min(self.group, inputs), read, LEAST_COLUMNS
        )


def _outputs(packed: DiskArray, start: int, stop: int) -> np.ndarray:
    """Unpacks some outputs, as uint8 [stop - start, rows of `packed`]."""
    words = packed.transposed(start // 8, ceil_div(stop, 8))
    values = np.empty((len(words), 8, packed.shape[0]), np.uint8)
    for output, nibble in enumerate(_NIBBLES):
        np.right_shift(words, 4 * nibble, out=values[:, output], casting="unsafe")
    values &= 15
    return values.reshape(-1, packed.shape[0])[start % 8 :][: stop - start]
