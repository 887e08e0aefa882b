"""GPTQ's layout: weight = (code - zero) * scale, with n = 32 / bits integers to a word.

qweight  int32 [inputs / n, outputs]
qzeros   int32 [groups, outputs / n]; the first format stores zero - 1, modulo 2^bits
scales   float [groups, outputs]
g_idx    int32 [inputs], each input's group; optional
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.stored import LEAST_COLUMNS, TensorFiles
from cpuinfer.checkpoint.quantized.packing import (
    WHOLE_ROW,
    WORD,
    ceil_div,
    describe_group,
    read_group,
    unpack,
    with_zero_points,
)
from cpuinfer.errors import CpuinferError
from cpuinfer.model.weights.tensors import Codes, QuantizedMatrix


@dataclass(frozen=True)
class Gptq:
    bits: int
    group: int
    version: int
    names = ("gptq", "gptq-marlin", "auto-gptq")
    notices = ()

    @classmethod
    def read(cls, config: ConfigFields) -> "Gptq":
        config.refuse("is_marlin_format", "adapter", "rotation")
        config.choice("pack_dtype", "int32", default="int32")
        # Entries that start with "-:" only leave modules unquantised, which the tensors show.
        if not all(key.startswith("-:") for key in config.section("dynamic").values):
            raise config.unsupported("dynamic", "all modules must share their settings")
        key = "checkpoint_format" if config.get("checkpoint_format") else "format"
        version = 2 if config.choice(key, "gptq", "gptq_v2", default="gptq") == "gptq_v2" else 1
        group = read_group(config, "group_size", -1)
        if config.flag("desc_act") and group != WHOLE_ROW and not config.flag("static_groups"):
            raise config.unsupported("desc_act", "use a release without act-order")
        return cls(int(config.choice("bits", 4, 8)), group, version)

    def __str__(self) -> str:
        return f"gptq int{self.bits} group={describe_group(self.group)} v{self.version}"

    def matrix(
        self, store: TensorFiles, module: str, shape: tuple[int, int]
    ) -> QuantizedMatrix | None:
        if module + ".qweight" not in store:
            return None
        outputs, inputs = shape
        per_word = 32 // self.bits
        group = min(self.group, inputs)
        groups = ceil_div(inputs, group)
        codes = store[module + ".qweight"].expect((ceil_div(inputs, per_word), outputs), WORD)
        zeros = store[module + ".qzeros"].expect((groups, ceil_div(outputs, per_word)), WORD)
        scales = store[module + ".scales"].expect((groups, outputs))
        order = None
        if module + ".g_idx" in store:
            order = store[module + ".g_idx"].expect((inputs,), WORD, np.dtype(np.int64))

        def read(start: int, stop: int) -> Codes:
            if order and not np.array_equal(order.whole(), np.arange(inputs) // group):
                raise CpuinferError(
                    f"tensor {order.name} is in act-order (desc_act), which is not supported"
                )
            points = unpack(zeros.columns(start // per_word, ceil_div(stop, per_word)), self.bits)
            points = points.T[start % per_word :][: stop - start]
            if self.version == 1:
                points = (points + 1) & (2**self.bits - 1)
            rows = unpack(codes.transposed(start, stop), self.bits)[:, :inputs]
            return with_zero_points(rows, scales.transposed(start, stop), points, scales)

        code: Literal["int4", "int8"] = "int4" if self.bits == 4 else "int8"
        return QuantizedMatrix(codes.name, shape, code, group, read, LEAST_COLUMNS)
