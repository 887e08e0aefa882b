"""The CPU that kernels are compiled for, and the tile shapes that suit it."""

import os
import platform
from functools import cache

from llvmlite import binding, ir

from cpuinfer.errors import CpuinferError

# Rows -> panels of the tiles that keep their accumulators in registers. Shapes change speed only.
TILES = {
    "avx512": {1: 4, 2: 4, 3: 4, 4: 4, 5: 2, 6: 2, 8: 2, 12: 2},
    "avx2": {1: 4, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1},
    "neon": {1: 4, 2: 2, 3: 1, 4: 1, 5: 1},
}
# For tiles that unpack quantised codes, which takes registers too.
CODE_TILES = {
    "avx512": {1: 4, 2: 4, 3: 4, 4: 4, 5: 2, 6: 2, 8: 2},
    "avx2": {1: 4, 2: 1, 3: 1, 4: 1},
    "neon": {1: 2, 2: 1, 3: 1},
}

# An FMA, a conversion from fp16 and a 16-bit sum: what LLVM makes of them shows the features.
_PROBE = """
declare <16 x float> @llvm.fma.v16f32(<16 x float>, <16 x float>, <16 x float>)
define <16 x float> @probe(<16 x half> %h, <16 x float> %x, <32 x i16> %i) {
  %w = fpext <16 x half> %h to <16 x float>
  %j = add <32 x i16> %i, %i
  %y = bitcast <32 x i16> %j to <16 x float>
  %r = call <16 x float> @llvm.fma.v16f32(<16 x float> %w, <16 x float> %x, <16 x float> %y)
  ret <16 x float> %r
}
"""


def cpu_name() -> str:
    return os.environ.get("NUMBA_CPU_NAME") or str(binding.get_host_cpu_name())


def cpu_features() -> str:
    features = os.environ.get("NUMBA_CPU_FEATURES")
    return str(binding.get_host_cpu_features().flatten()) if features is None else features


@cache
def instruction_set() -> str:
    """One of `TILES`. Refuses a target below AVX2, on which fp16 code would crash."""
    if platform.machine() == "aarch64":
        return "neon"
    if platform.machine() == "x86_64":
        code = _probe_assembly().splitlines()

        def uses(instruction: str, register: str) -> bool:
            return any(instruction in line and register in line for line in code)

        for name, register in (("avx512", "zmm"), ("avx2", "ymm")):
            if all(uses(needed, register) for needed in ("vfmadd", "vcvtph2ps", "vpaddw")):
                return name
    raise CpuinferError(
        f"This CPU ({platform.machine()}, {cpu_name()}) is not supported: "
        "cpuinfer needs AVX2 with FMA and F16C, or AArch64."
    )


def instruction_set_of(module: ir.Module) -> str:
    """A module may be compiled for AArch64 on another machine."""
    return "neon" if module.triple.startswith("aarch64") else instruction_set()


def tile_rows() -> list[int]:
    return sorted(TILES[instruction_set()].keys() | CODE_TILES[instruction_set()].keys())


def _probe_assembly() -> str:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_default_triple()
    machine = target.create_target_machine(cpu=cpu_name(), features=cpu_features())
    return str(machine.emit_assembly(binding.parse_assembly(_PROBE)))
