"""The table of dot-product instructions. Which one a product uses changes only its speed."""

from cpuinfer.kernels.matmul.float_dots import Bf16Pairs, Dot
from cpuinfer.kernels.matmul.formats import FORMATS, Format
from cpuinfer.kernels.matmul.integer_dots import (
    Amx,
    I8mm,
    Integers,
    Shorts,
    SignedBytes,
    SplitShorts,
    WideningBytes,
    WideningShorts,
)
from cpuinfer.kernels.simd.target import REGISTER_BITS

_VPDPBUSD, _VPDPWSSD = "x86.avx512.vpdpbusd.", "x86.avx512.vpdpwssds."
_SDOT, _USDOT = "aarch64.neon.sdot.v4i32.v16i8", "aarch64.neon.usdot.v4i32.v16i8"

# Within an instruction set, the first entry that takes a format needs no further CPU feature.
DOTS = (
    *(Dot("fma", name) for name in REGISTER_BITS),
    *(WideningShorts("vpmaddwd", name) for name in ("avx2", "avx512")),
    *(WideningBytes("vpmaddubsw", name) for name in ("avx2", "avx512")),
    WideningShorts("smlal", "neon"),
    WideningBytes("smlal", "neon"),
    Shorts("vpdpwssd", "avx2", ("avxvnni",), _VPDPWSSD + "256"),
    Integers("vpdpbusd", "avx2", ("avxvnni",), _VPDPBUSD + "256"),
    Shorts("vpdpwssd", "avx512", ("avx512vnni",), _VPDPWSSD + "512"),
    Integers("vpdpbusd", "avx512", ("avx512vnni",), _VPDPBUSD + "512"),
    Bf16Pairs("vdpbf16ps", "avx512", ("avx512bf16",), "x86.avx512bf16.dpbf16ps.512"),
    Amx("amx", "avx512", ("avx512vnni", "amx-tile", "amx-int8"), _VPDPBUSD + "512"),
    SplitShorts("sdot", "neon", ("dotprod",), _SDOT),
    SignedBytes("sdot", "neon", ("dotprod",), _SDOT),
    I8mm("i8mm", "neon", ("i8mm",), _USDOT),
)


def basic_dot(format: Format, instruction_set: str) -> Dot:
    """Return the format's instruction that every CPU of the instruction set has."""
    return next(d for d in DOTS if d.instruction_set == instruction_set and d.takes(format))


def usable_dots(format: Format) -> list[Dot]:
    """Return the format's instructions that this CPU has, the basic one first."""
    return [dot for dot in DOTS if dot.takes(format) and dot.usable()]


def tile_rows() -> list[int]:
    """Return the heights of the tiles that this CPU may use."""
    shapes = (dot.shapes(format) for format in FORMATS.values() for dot in usable_dots(format))
    return sorted({rows for heights in shapes for rows in heights})
