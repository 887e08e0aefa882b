"""Instructions as their makers' manuals define them, in scalar code that runs on any CPU.

`modelled(dot)` emits the very tiles of `dot`, with a call to one of these for each instruction.
"""

from dataclasses import astuple
from functools import cache

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from cpuinfer.kernels.runtime.compiler import compiled
from cpuinfer.kernels.simd.native import (
    I8,
    I64,
    Bytes,
    as_floats,
    as_ints,
    as_longs,
    as_shorts,
    call_named,
    helper,
)
from cpuinfer.kernels.simd.vectors import first_lane, fma, load_bf16

# AMX's state, for one thread: its configuration, then 8 registers of 16 rows of 64 bytes.
_AMX = np.zeros(64 + 8 * 1024, np.uint8)
_SMALLEST_NORMAL = 2.0**-126


@helper
def _signed(data, index):
    return (np.int64(data[index]) ^ 0x80) - 0x80


@helper
def _short(data, index):
    return (np.int64(as_shorts(data)[index]) ^ 0x8000) - 0x8000


@helper
def _flushed(x):
    return np.float32(0) if abs(x) < _SMALLEST_NORMAL else x


def pmaddwd(size: int, out: Bytes, a: Bytes, b: Bytes, _: Bytes) -> None:
    for i in range(0, size // 2, 2):
        as_ints(out)[i // 2] = _short(a, i) * _short(b, i) + _short(a, i + 1) * _short(b, i + 1)


def pmaddubsw(size: int, out: Bytes, a: Bytes, b: Bytes, _: Bytes) -> None:
    for i in range(0, size, 2):
        pair = np.int64(a[i]) * _signed(b, i) + np.int64(a[i + 1]) * _signed(b, i + 1)
        as_shorts(out)[i // 2] = max(-32768, min(32767, pair))


def vpdpwssds(size: int, out: Bytes, sums: Bytes, a: Bytes, b: Bytes) -> None:
    for i in range(0, size // 2, 2):
        pair = _short(a, i) * _short(b, i) + _short(a, i + 1) * _short(b, i + 1)
        as_ints(out)[i // 2] = max(-(2**31), min(2**31 - 1, as_ints(sums)[i // 2] + pair))


def vpdpbusd(size: int, out: Bytes, sums: Bytes, a: Bytes, b: Bytes) -> None:
    """Also Arm's usdot."""
    for i in range(size):
        as_ints(sums)[i // 4] += np.int64(a[i]) * _signed(b, i)
        as_ints(out)[i // 4] = as_ints(sums)[i // 4]


def sdot(size: int, out: Bytes, sums: Bytes, a: Bytes, b: Bytes) -> None:
    for i in range(size):
        as_ints(sums)[i // 4] += _signed(a, i) * _signed(b, i)
        as_ints(out)[i // 4] = as_ints(sums)[i // 4]


def usmmla(size: int, out: Bytes, sums: Bytes, a: Bytes, b: Bytes) -> None:
    for place in range(4):
        total = np.int64(as_ints(sums)[place])
        for k in range(8):
            total += np.int64(a[place // 2 * 8 + k]) * _signed(b, place % 2 * 8 + k)
        as_ints(out)[place] = total


def vdpbf16ps(size: int, out: Bytes, sums: Bytes, a: Bytes, b: Bytes) -> None:
    for lane in range(size // 4):
        total = _flushed(as_floats(sums)[lane])
        for i in (2 * lane + 1, 2 * lane):
            x, y = first_lane(load_bf16(a, i)), first_lane(load_bf16(b, i))
            total = _flushed(first_lane(fma(_flushed(x), _flushed(y), total)))
        as_floats(out)[lane] = total


@helper
def _tile(state, operand):
    """Its memory, rows and bytes a row. Without palette 1 it has none."""
    index = np.int64(operand[0])
    rows = np.int64(state[48 + index]) if state[0] == 1 else 0
    return state + (64 + 1024 * index), rows, np.int64(as_shorts(state)[8 + index])


def ldtilecfg(_size: int, state: Bytes, settings: Bytes, _b: Bytes, _c: Bytes) -> None:
    for i in range(64 + 8 * 1024):
        state[i] = settings[i] if i < 64 else 0


def tilerelease(_size: int, state: Bytes, _a: Bytes, _b: Bytes, _c: Bytes) -> None:
    state[0] = 0


def tilezero(_size: int, state: Bytes, register: Bytes, _b: Bytes, _c: Bytes) -> None:
    for i in range(1024):
        _tile(state, register)[0][i] = 0


def tileloadd(_size: int, state: Bytes, register: Bytes, memory: Bytes, stride: Bytes) -> None:
    tile, rows, width = _tile(state, register)
    for row in range(rows):
        for i in range(width):
            tile[64 * row + i] = memory[as_longs(stride)[0] * row + i]


def tilestored(_size: int, state: Bytes, register: Bytes, memory: Bytes, stride: Bytes) -> None:
    tile, rows, width = _tile(state, register)
    for row in range(rows):
        for i in range(width):
            memory[as_longs(stride)[0] * row + i] = tile[64 * row + i]


def tdpbsud(_size: int, state: Bytes, target: Bytes, left: Bytes, right: Bytes) -> None:
    (sums, rows, width), (a, _, depth) = _tile(state, target), _tile(state, left)
    b = _tile(state, right)[0]
    for row in range(rows):
        for k in range(depth):
            for column in range(width // 4):
                code = np.int64(b[k // 4 * 64 + 4 * column + k % 4])
                as_ints(sums)[16 * row + column] += _signed(a, 64 * row + k) * code


_MODELS = {
    "x86.avx2.pmadd.wd": pmaddwd,
    "x86.avx512.pmaddw.d.512": pmaddwd,
    "x86.avx2.pmadd.ub.sw": pmaddubsw,
    "x86.avx512.pmaddubs.w.512": pmaddubsw,
    "x86.avx512.vpdpwssds.256": vpdpwssds,
    "x86.avx512.vpdpwssds.512": vpdpwssds,
    "x86.avx512.vpdpbusd.256": vpdpbusd,
    "x86.avx512.vpdpbusd.512": vpdpbusd,
    "x86.avx512bf16.dpbf16ps.512": vdpbf16ps,
    "x86.ldtilecfg": ldtilecfg,
    "x86.tilerelease": tilerelease,
    "x86.tilezero": tilezero,
    "x86.tileloadd64": tileloadd,
    "x86.tilestored64": tilestored,
    "x86.tdpbsud": tdpbsud,
    "aarch64.neon.sdot.v4i32.v16i8": sdot,
    "aarch64.neon.usdot.v4i32.v16i8": vpdpbusd,
    "aarch64.neon.usmmla.v4i32.v16i8": usmmla,
}


class _Modelled:
    def call(self, builder, intrinsic, result, *operands):
        def pointer(value, slot):
            """Vectors and numbers are passed in memory."""
            if not value.type.is_pointer:
                value, given = builder.bitcast(slots[slot], value.type.as_pointer()), value
                builder.store(given, value)
            return builder.bitcast(value, I8.as_pointer())

        slots = _slots(builder)
        out, size = slots[3], 0
        if result == ir.VoidType():
            out = builder.module.globals.get("model_amx") or ir.GlobalVariable(
                builder.module, I8, "model_amx"
            )
        else:
            size = result.count * getattr(result.element, "width", 32) // 8
        pointers = map(pointer, [*[*operands, *slots][:3], out], range(4))
        *given, out = pointers
        symbol = f"model_{_MODELS[intrinsic].__name__}"
        call_named(builder, symbol, ir.VoidType(), I64(size), out, *given)
        return builder.load(builder.bitcast(out, result.as_pointer())) if size else None

    def hidden(self, builder, register):
        return register


def _slots(builder):
    if not hasattr(builder.function, "model_slots"):
        kind = ir.VectorType(I64, 8)
        builder.function.model_slots = [cgutils.alloca_once(builder, kind, 2) for _ in range(4)]
    return builder.function.model_slots


@cache
def modelled(dot):
    binding.add_symbol("model_amx", _AMX.ctypes.data)
    for model in _MODELS.values():
        binding.add_symbol(f"model_{model.__name__}", compiled(model).address)
    name, instruction_set, _, intrinsic = astuple(dot)
    kind = type(f"Modelled{type(dot).__name__}", (_Modelled, type(dot)), {"__module__": __name__})
    return kind(name, instruction_set, (), intrinsic)
