"""Primitives for threads that share memory: atomics, waiting, and the floating-point mode."""

import platform

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cpuinfer.kernels.simd.native import I8, I32, I64, LONGS, call_named, helper, primitive
from cpuinfer.kernels.simd.vectors import Builder, Value

_ARM = platform.machine() == "aarch64"
_SYS_FUTEX = 98 if _ARM else 202
FUTEX_WAIT, FUTEX_WAKE = 128, 129  # Private to the process.
_SPINS = 100


@primitive(types.int64, LONGS)
def atomic_load(builder: Builder, cell: Value) -> Value:
    return builder.load_atomic(cell, "seq_cst", 8)


@primitive(types.int64, LONGS, types.int64)
def atomic_swap(builder: Builder, cell: Value, value: Value) -> Value:
    return builder.atomic_rmw("xchg", cell, value, "seq_cst")


@primitive(types.int64, LONGS, types.int64)
def atomic_add(builder: Builder, cell: Value, amount: Value) -> Value:
    """Add to the cell, and return its value before."""
    return builder.atomic_rmw("add", cell, amount, "seq_cst")


@primitive(types.boolean, LONGS, types.int64, types.int64)
def atomic_replace(builder: Builder, cell: Value, before: Value, value: Value) -> Value:
    """Compare and swap: store `value` if the cell still holds `before`, and say whether it did."""
    return builder.extract_value(builder.cmpxchg(cell, before, value, "seq_cst"), 1)


@primitive(types.int64)
def now(builder: Builder) -> Value:
    """Read CLOCK_MONOTONIC, in nanoseconds."""
    time = cgutils.alloca_once(builder, I64, size=2)
    call_named(builder, "clock_gettime", I32, I32(1), time)
    seconds, nanoseconds = (builder.load(builder.gep(time, [I64(i)])) for i in range(2))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@primitive(types.void, LONGS, types.int64, types.int64)
def futex(builder: Builder, cell: Value, operation: Value, value: Value) -> None:
    """Sleep while the cell's low 32 bits equal `value`, or wake `value` of its sleepers."""
    call_named(builder, "syscall", I64, I64(_SYS_FUTEX), cell, operation, value, I64(0))


@primitive(types.void)
def _relax(builder: Builder) -> None:
    if _ARM:
        call_named(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))
    else:
        call_named(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def yield_core(builder: Builder) -> None:
    call_named(builder, "sched_yield", I32)


@helper
def back_off(waits: int) -> int:
    """Spin at first, then let whatever else wants this core have it. Returns waits + 1."""
    if waits < _SPINS:
        _relax()
    else:
        yield_core()
    return waits + 1


@primitive(types.voidptr)
def standard_rounding(builder: Builder) -> Value:
    """Round to nearest and keep subnormals, whatever other libraries set. Returns the old mode."""
    saved = builder.bitcast(cgutils.alloca_once(builder, I64, size=8), I8.as_pointer())
    call_named(builder, "fegetenv", I32, saved)
    restore_rounding(builder, builder.inttoptr(I64(-1), I8.as_pointer()))  # FE_DFL_ENV
    return saved


@primitive(types.void, types.voidptr)
def restore_rounding(builder: Builder, saved: Value) -> None:
    call_named(builder, "fesetenv", I32, saved)
