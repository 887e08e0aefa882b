"""Tells how a checkpoint was quantised."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from cpuinfer.checkpoint.config.fields import ConfigFields, read_fields
from cpuinfer.checkpoint.files.stored import TensorFiles
from cpuinfer.checkpoint.quantized.awq import Awq
from cpuinfer.checkpoint.quantized.compressed import CompressedTensors
from cpuinfer.checkpoint.quantized.fp8 import Fp8
from cpuinfer.checkpoint.quantized.gptq import Gptq
from cpuinfer.checkpoint.quantized.modelopt import ModelOpt
from cpuinfer.checkpoint.quantized.mxfp4 import Mxfp4
from cpuinfer.errors import CpuinferError
from cpuinfer.model.weights.tensors import BlockMatrix, QuantizedMatrix


class Scheme(Protocol):
    """A way to store quantised matrices. Its `str` has all that the config adds to the tensors."""

    @property
    def names(self) -> tuple[str, ...]:
        """The values of --quantization that match it."""

    @property
    def notices(self) -> tuple[str, ...]: ...

    def matrix(
        self, store: TensorFiles, module: str, shape: tuple[int, int]
    ) -> QuantizedMatrix | BlockMatrix | None:
        """Returns the module's weight, or None if it was left unquantised."""


_METHODS: dict[str, Callable[[ConfigFields], Scheme | None]] = {
    "awq": Awq.read,
    "gptq": Gptq.read,
    "compressed-tensors": CompressedTensors.read,
    "mxfp4": lambda _: Mxfp4(),
    "fp8": Fp8.read,
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ModelOpt.read),
}
# Where releases kept their settings before config.json had a place for them.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def read_scheme(folder: Path, config: ConfigFields) -> Scheme | None:
    for holder in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config", "quantization"):
            if holder.get(key):
                return _read(holder.section(key), None)
    for name, method in SIDE_FILES.items():
        if os.path.lexists(path := folder / name):
            return _read(read_fields(path), method)
    return None


def _read(settings: ConfigFields, method: str | None) -> Scheme | None:
    if settings.get("quant_algo"):  # ModelOpt names no method in its earlier releases.
        method = "modelopt"
    if method is None and settings.get("quant_method") is None:
        raise settings.invalid("quant_method", "one of " + ", ".join(_METHODS))
    return _METHODS[settings.choice("quant_method", *_METHODS, default=method)](settings)


def check_scheme(scheme: Scheme | None, asked: str | None) -> None:
    """Refuses a --quantization that the checkpoint does not have."""
    if asked is None:
        return
    if asked.lower().replace("_", "-") in (scheme.names if scheme else ("none",)):
        return
    if scheme:
        raise CpuinferError(
            f"--quantization {asked} does not match the checkpoint, which is {scheme.names[0]}; "
            "leave the flag out"
        )
    raise CpuinferError(
        f"--quantization {asked} does not match the checkpoint, which is not quantised; "
        "leave the flag out: --dtype int8 or int4 quantises it at load"
    )
