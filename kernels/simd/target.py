"""The CPU that Numba compiles kernels for, and what it can do."""

import ctypes
import platform
from functools import cache
from typing import NamedTuple

from llvmlite import binding, ir
from numba.core import codegen, config

from cpuinfer.errors import CpuinferError

REGISTER_BITS = {"avx512": 512, "avx2": 256, "neon": 128}  # Of each instruction set.

# Feature -> the entry of Linux's auxiliary vector that announces it, and the bit.
_ARM_FEATURES = {"dotprod": (16, 20), "i8mm": (26, 13)}
_ASK_FOR_AMX = (158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)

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
    return str(binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME)


@cache
def feature_flags() -> str:
    """Return the features as Numba gives them to LLVM. It turns AVX off for some names of CPUs."""
    chosen = config.CPU_FEATURES
    return str(codegen.get_host_cpu_features() if chosen is None else chosen)


@cache
def features() -> frozenset[str]:
    """Return the CPU's features by LLVM's names. Linux is asked for Arm's, which LLVM guesses."""
    found = {flag[1:] for flag in feature_flags().split(",") if flag.startswith("+")}
    if platform.machine() == "aarch64" and config.CPU_FEATURES is None:
        entry = ctypes.CDLL(None).getauxval
        found |= {name for name, (key, bit) in _ARM_FEATURES.items() if entry(key) >> bit & 1}
    return frozenset(found)


class Streaming(NamedTuple):
    """The way in which a CPU reads long runs of memory fastest."""

    cache_level: int = 1  # That prefetches fill. A farther one may have more lines on their way.
    ahead: int = 3072  # The bytes that a tile prefetches by, over all its panels.
    one_panel_rows: tuple[int, ...] = ()  # With so many rows, a tile reads one panel, not several.
    block_panels: int = 4  # Of GGUF's types, that a single row reads side by side.


_STREAMING = {
    "znver4": Streaming(2, 6144, (2, 3, 4), 2),
    "znver5": Streaming(1, 6144, (1, 2, 3, 4), 1),
}


def streaming() -> Streaming:
    return _STREAMING.get(cpu_name(), Streaming())


def enable(function: ir.Function, wanted: tuple[str, ...]) -> None:
    """Let a function use those of `features` that LLVM may not know of."""
    if wanted and function.module.triple.startswith("aarch64"):
        flags = ",".join(f"+{name}" for name in ("neon", *wanted))
        set.add(function.attributes, f'"target-features"="{flags}"')  # llvmlite would refuse it.


@cache
def amx_granted() -> bool:
    """Ask Linux for AMX, which a process must do before it uses it."""
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_AMX)) == 0)


@cache
def instruction_set() -> str:
    """Return this CPU's key in `REGISTER_BITS`. Below AVX2, refuse: fp16 code would crash."""
    if platform.machine() == "aarch64":
        return "neon"
    if platform.machine() == "x86_64":
        code = machine().emit_assembly(binding.parse_assembly(_PROBE)).splitlines()

        def uses(instruction: str, register: str) -> bool:
            return any(instruction in line and register in line for line in code)

        for name, register in (("avx512", "zmm"), ("avx2", "ymm")):
            if all(uses(needed, register) for needed in ("vfmadd", "vcvtph2ps", "vpaddw")):
                return name
    hidden = platform.machine() == "x86_64" and binding.get_host_cpu_features().get("avx2")
    cure = " Numba leaves out this CPU's AVX2; try NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES="
    raise CpuinferError(
        f"This CPU ({platform.machine()}, {cpu_name()}) is not supported: "
        "cpuinfer needs AVX2 with FMA and F16C, or AArch64." + (cure if hidden else "")
    )


def instruction_set_of(module: ir.Module) -> str:
    """Return a module's instruction set. It may be compiled for AArch64 on another machine."""
    return "neon" if module.triple.startswith("aarch64") else instruction_set()


def machine() -> binding.TargetMachine:
    """Make a target machine, and set LLVM up: Numba never does if every kernel is cached."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=cpu_name(), features=feature_flags())
