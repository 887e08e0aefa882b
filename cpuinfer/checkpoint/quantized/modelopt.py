"""NVIDIA ModelOpt's checkpoints. Each module is NVFP4, FP8 or unquantised, as its type shows.

An FP8 `weight_scale` is a single number, one for each output, or one for each block of 128 x 128.
"""

from dataclasses import dataclass

import numpy as np

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.stored import TensorFiles
from cpuinfer.checkpoint.quantized import nvfp4
from cpuinfer.checkpoint.quantized.fp8 import Fp8
from cpuinfer.checkpoint.quantized.packing import UNUSED_ACTIVATION_SCALES
from cpuinfer.model.weights.tensors import BlockMatrix, QuantizedMatrix

_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_ALGORITHMS = (*_NVFP4, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES")


@dataclass(frozen=True)
class ModelOpt:
    algorithm: str
    names = ("modelopt", "modelopt-fp4", "modelopt-mixed", "nvfp4", "fp8")
    notices = (UNUSED_ACTIVATION_SCALES,)

    @classmethod
    def read(cls, config: ConfigFields) -> "ModelOpt | None":
        """Reads either form of the settings. None means that only the KV cache is quantised."""
        if config.get("quantization"):  # As hf_quant_config.json nests them.
            config = config.section("quantization")
        if config.get("quant_algo") is None:
            return None
        algorithm = config.choice("quant_algo", *_ALGORITHMS, "MIXED_PRECISION")
        if algorithm in _NVFP4:
            config.choice("group_size", nvfp4.GROUP, default=nvfp4.GROUP)
        config.refuse("pre_quant_scale", "has_zero_point")
        layers = config.section("quantized_layers")
        for module in layers.values:
            layers.section(module).choice("quant_algo", *_ALGORITHMS)
        return cls(algorithm)

    def __str__(self) -> str:
        return f"modelopt {self.algorithm}"

    def matrix(
        self, store: TensorFiles, module: str, shape: tuple[int, int]
    ) -> QuantizedMatrix | BlockMatrix | None:
        weight = store.weight(module)
        if weight.dtype != np.uint8:
            return Fp8(block=(128, 128)).matrix(store, module, shape)
        scales = store[module + ".weight_scale"]
        return nvfp4.nvfp4_matrix(weight, scales, store[module + ".weight_scale_2"], shape)
