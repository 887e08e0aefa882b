"""Records a tiny model here in every type, and verifies the records on emulated AArch64 CPUs.

python -m tests.arm.check [--dots sdot ...] [--cases w8a8 ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import ml_dtypes
import numpy as np

from cpuinfer.config import EngineConfig
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.model.checks.selftest import ANSWERS
from tests.arm import emulator
from tests.arm.emulator import CPUS
from tests.images.checkpoints import write_family
from tests.support.checking import printed
from tests.support.tiny import write_llama

_CHOICES = next(f for f in fields(EngineConfig) if f.name == "dtype").metadata["choices"]
# A case is a model, a --dtype and a --kv-cache-dtype.
CASES = {
    **{dtype: ("plain", dtype, "fp16") for dtype in _CHOICES if dtype in FORMATS},
    "int8-kv": ("plain", "int8", "int8"),
    "int8-dot-kv": ("plain", "fp16", "int8-dot"),
    "images": ("tower", "w16a16", "fp16"),
    "ready-made": ("packed", "fp16", "fp16"),
    "ready-made-w8a8": ("packed", "w8a8", "fp16"),
}
# GGUF's types, experts and recurrences have no record here, but answers that every CPU must give.
KNOWN = [case for case in ANSWERS if case not in CASES and not case.startswith(("given", "kv"))]
_WIDTHS = {"hidden_size": 96, "intermediate_size": 352}  # Long groups, short ones and a ragged end.
_WEIGHTS = {
    "self_attn": {"num_bits": 8, "strategy": "channel"},
    "mlp": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "down_proj": {"num_bits": 8, "type": "float", "strategy": "tensor"},
}


def _pack(tensors):
    """As compressed-tensors would with `_WEIGHTS`, but with made-up scales."""
    for name in [name for name in tensors if "_proj" in name]:
        weight = tensors[name].astype(np.float32)
        if "down_proj" in name:
            codes, scale, grid = (512 * weight).astype(ml_dtypes.float8_e4m3fn), 1 / 512, (1, 1)
        elif "mlp" in name:
            codes, scale, grid = (28 * weight).astype(np.int8), 1 / 28, (len(weight), 3)
        else:
            codes, scale, grid = (500 * weight).astype(np.int8), 1 / 500, (len(weight), 1)
        spread = np.linspace(0.7, 1.3, np.prod(grid), dtype=np.float32).reshape(grid)
        tensors |= {name: codes, f"{name}_scale": scale * spread}


def record(folder, cases):
    groups = {name: {"weights": weights} for name, weights in _WEIGHTS.items()}
    scheme = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    scheme["config_groups"] = groups
    write_llama(folder / "plain", **_WIDTHS)
    write_llama(folder / "packed", **_WIDTHS, edit=_pack, quantization_config=scheme)
    write_family("qwen3", folder / "tower")
    for case in cases:
        model, dtype, kv = CASES[case]
        words = ["-m", folder / model, "-d", dtype, "--kv-cache-dtype", kv, "--max-model-len", 272]
        status, output = printed(*words, "--json", "--record", folder / f"{model}.{case}.json")
        assert status == 0, output


def verify(folder, known, dot):
    """Whether every record in `folder` verifies with this instruction, and these answers."""
    print(f"{CPUS[dot]}, with {dot}:", flush=True)
    command = [emulator.python(CPUS[dot], folder), "-m", "tests.arm.guest", folder, *known]
    inherited = {name: value for name, value in os.environ.items() if "NUMBA_CPU" not in name}
    return subprocess.run(command, env=inherited | {"CPUINFER_DOT": dot}).returncode == 0


def main(words):
    parser = argparse.ArgumentParser("tests.arm.check", description=__doc__.partition("\n")[0])
    parser.add_argument("--dots", nargs="+", choices=CPUS, default=CPUS)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *KNOWN], default=[*CASES, *KNOWN])
    arguments = parser.parse_args(words)
    if emulator.MISSING:
        parser.error(emulator.MISSING)
    known = [case for case in arguments.cases if case in KNOWN]
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder), [case for case in arguments.cases if case in CASES])
        return sum(not verify(Path(folder), known, dot) for dot in arguments.dots)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
