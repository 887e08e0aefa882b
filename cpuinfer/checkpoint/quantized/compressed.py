"""compressed-tensors: weight = (code - zero) * scale, with signed codes and zeros.

weight             int8 or float8_e4m3fn [outputs, inputs], or else
weight_packed      int32 [outputs, inputs * bits / 32], each code plus 2^(bits - 1)
weight_scale       float [row blocks, groups], or a single number
weight_zero_point  if asymmetric: int8 as the scales, or packed likewise along the outputs

NVFP4's tensors are in `nvfp4.py`.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.stored import DiskArray, TensorFiles
from cpuinfer.checkpoint.quantized import nvfp4
from cpuinfer.checkpoint.quantized.packing import (
    FP8,
    UNUSED_ACTIVATION_SCALES,
    WHOLE_ROW,
    WORD,
    as_matrix,
    ceil_div,
    describe_group,
    fp8_codes,
    read_block,
    read_group,
    unpack,
    with_zero_points,
)
from cpuinfer.errors import CpuinferError
from cpuinfer.model.weights.tensors import BlockMatrix, Codes, QuantizedMatrix

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
)
_INT8 = np.dtype(np.int8)


class _Layout(NamedTuple):
    symmetric: bool  # First, so that layouts which need a zero point sort first.
    code: Literal["int4", "int8", "fp8", "nvfp4"]
    rows: int  # How many outputs share a scale,
    group: int  # and how many inputs.

    @property
    def bits(self) -> int:
        return 4 if self.code == "int4" else 8

    def __str__(self) -> str:
        rows = {1: "", WHOLE_ROW: " rows=all"}.get(self.rows, f" rows={self.rows}")
        zeros = "" if self.symmetric else " asymmetric"
        return f"{self.code} group={describe_group(self.group)}{rows}{zeros}"


@dataclass(frozen=True)
class CompressedTensors:
    layouts: tuple[_Layout, ...]
    notices: tuple[str, ...]

    @classmethod
    def read(cls, config: ConfigFields) -> "CompressedTensors":
        config.refuse("transform_config", "moe_sparsity_config")
        config.section("sparsity_config").choice("format", "dense", default="dense")
        config.choice("format", *_FORMATS, "mixed-precision")
        section = config.section("config_groups")
        groups = [section.section(name) for name in section.values]
        layouts = {_read_layout(group) for group in groups if group.get("weights")}
        if not layouts:
            raise config.invalid("config_groups", "an object that says how weights are quantised")
        notices = []
        if any(
            group.get("input_activations") or group.get("output_activations") for group in groups
        ):
            notices.append(UNUSED_ACTIVATION_SCALES)
        if config.get("kv_cache_scheme"):
            notices.append("the checkpoint's kv_cache_scheme is not used; see --kv-cache-dtype")
        return cls(tuple(sorted(layouts)), tuple(notices))

    @property
    def names(self) -> tuple[str, ...]:
        floats = {layout.code for layout in self.layouts} & {"fp8", "nvfp4"}
        return ("compressed-tensors", *sorted(floats))

    def __str__(self) -> str:
        return "compressed-tensors " + ", ".join(map(str, self.layouts))

    def matrix(
        self, store: TensorFiles, module: str, shape: tuple[int, int]
    ) -> QuantizedMatrix | BlockMatrix | None:
        """Finds a weight's layout by shapes and types, as `targets` name modules in memory."""
        if module + ".weight_scale" not in store and module + ".weight_packed" not in store:
            return None
        for layout in self.layouts[:-1]:
            with suppress(CpuinferError):
                return _matrix(layout, store, module, shape)
        return _matrix(self.layouts[-1], store, module, shape)


def _read_layout(group: ConfigFields) -> _Layout:
    group.choice("format", *_FORMATS, default=_FORMATS[0])
    weights = group.section("weights")
    weights.refuse("dynamic", "sub_block_structure")
    if weights.get("actorder") not in (None, False, "weight", "static"):
        raise weights.unsupported("actorder", "use a release without act-order by group")
    symmetric = weights.flag("symmetric", True)
    code: Literal["int4", "int8", "fp8"] = "fp8"
    if weights.choice("type", "int", "float", default="int") == "int":
        code = "int4" if weights.choice("num_bits", 4, 8, default=8) == 4 else "int8"
    else:
        if not symmetric:
            raise weights.unsupported("symmetric", "float weights have no zero point")
        if weights.choice("num_bits", 4, 8, default=8) == 4:
            weights.choice("strategy", "tensor_group", default="tensor_group")
            return _Layout(symmetric, "nvfp4", 1, weights.choice("group_size", nvfp4.GROUP))
    implied = "tensor" if weights.get("group_size") is None else "group"
    strategy = weights.choice("strategy", "tensor", "channel", "group", "block", default=implied)
    if strategy == "block":
        return _Layout(symmetric, code, *read_block(weights, "block_structure"))
    size = read_group(weights, "group_size") if strategy == "group" else WHOLE_ROW
    return _Layout(symmetric, code, WHOLE_ROW if strategy == "tensor" else 1, size)


def _matrix(
    layout: _Layout, store: TensorFiles, module: str, shape: tuple[int, int]
) -> QuantizedMatrix | BlockMatrix:
    if layout.code == "nvfp4":
        packed, steps = store[module + ".weight_packed"], store[module + ".weight_scale"]
        divisor = store[module + ".weight_global_scale"]
        return nvfp4.nvfp4_matrix(packed, steps, divisor, shape, divides=True)
    outputs, inputs = shape
    grid = (ceil_div(outputs, layout.rows), ceil_div(inputs, layout.group))
    per_word = 32 // layout.bits
    middle = 2 ** (layout.bits - 1)
    if module + ".weight_g_idx" in store:
        raise CpuinferError(
            f"tensor {module}.weight_g_idx is for act-order, which is not supported"
        )
    if layout.code != "fp8" and module + ".weight_packed" in store:
        codes = store[module + ".weight_packed"].expect((outputs, ceil_div(inputs, per_word)), WORD)
    else:
        codes = store[module + ".weight"].expect(shape, FP8 if layout.code == "fp8" else _INT8)
    scales = as_matrix(store[module + ".weight_scale"]).expect(grid)
    zeros = None if layout.symmetric else as_matrix(store[module + ".weight_zero_point"])
    if zeros and zeros.dtype == WORD:
        zeros.expect((ceil_div(grid[0], per_word), grid[1]), WORD)
    elif zeros:
        zeros.expect(grid, _INT8)

    def read(start: int, stop: int) -> Codes:
        first, last = start // layout.rows, ceil_div(stop, layout.rows)
        row_blocks = np.arange(start, stop) // layout.rows - first
        points: np.ndarray | int = 0 if layout.code == "fp8" else middle
        if zeros and zeros.dtype == WORD:
            words = zeros.rows(first // per_word, ceil_div(last, per_word))
            points = unpack(words.T, layout.bits).T[row_blocks + first % per_word]
        elif zeros:
            points = zeros.rows(first, last)[row_blocks].astype(np.int16) + middle
        rows = _unsigned(codes, start, stop, layout.bits)[:, :inputs]
        return with_zero_points(rows, scales.rows(first, last)[row_blocks], points, scales)

    return QuantizedMatrix(codes.name, shape, layout.code, min(layout.group, inputs), read)


def _unsigned(codes: DiskArray, start: int, stop: int, bits: int) -> np.ndarray:
    if codes.dtype == FP8:
        return fp8_codes(codes, start, stop)
    if codes.dtype == WORD:
        return unpack(codes.rows(start, stop), bits)
    octets = codes.rows(start, stop).view(np.uint8)
    octets += 2 ** (bits - 1)
    if octets.max(initial=0) >= 2**bits:
        raise CpuinferError(f"tensor {codes.name} holds values that do not fit in {bits} bits")
    return octets
