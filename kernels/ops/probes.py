"""Kernels that only read memory, or only multiply: the limits of all the others."""

from functools import cache, partial

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.float_dots import Dot
from cpuinfer.kernels.matmul.integer_dots import Amx, I8mm
from cpuinfer.kernels.matmul.matrix_tiles import thread_set_up
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.runtime.compiler import specialised
from cpuinfer.kernels.runtime.plan import Operation
from cpuinfer.kernels.simd import target
from cpuinfer.kernels.simd.emit import cast, loop, pick
from cpuinfer.kernels.simd.native import (
    FLOATS,
    I8,
    I16,
    I64,
    Bytes,
    Floats,
    as_floats,
    call,
    primitive,
)
from cpuinfer.kernels.simd.vectors import (
    FLOATS16,
    INTS16,
    Builder,
    Value,
    load,
    prefetch_stream,
    splat,
    store,
)

_STREAM = 131088  # Floats. Not a power of two, so that streams use different cache sets.
READ_BYTES = 4 * 4 * _STREAM
_SPIN_FLOATS = 16 * LANES


class Read(Operation):
    """Reads four prefetched streams at once, which keeps more loads in flight than one does."""

    data: Floats
    blocks: int

    def tasks(self, threads: int) -> int:
        return self.blocks

    def run(self, task: int, scratch: Bytes) -> None:
        block, seen = self.data + task * 4 * _STREAM, splat(0.0)
        for index in range(0, _STREAM, LANES):
            for stream in range(4):
                prefetch_stream(block + (stream * _STREAM + index + 256))
            pair = load(block, index) + load(block, index + _STREAM)
            seen = seen + (
                pair + (load(block, index + 2 * _STREAM) + load(block, index + 3 * _STREAM))
            )
        store(as_floats(scratch), 0, seen)


class Spin(Operation):
    """Runs independent chains of one instruction, which stay in registers."""

    function: int  # From `spinner`.
    rounds: int
    count: int

    def tasks(self, threads: int) -> int:
        return self.count

    def run(self, task: int, scratch: Bytes) -> None:
        values = as_floats(scratch)
        for index in range(0, _SPIN_FLOATS, LANES):
            store(values, index, 0.0)
        call(self.function, self.rounds, values)

    def scratch_bytes(self) -> int:
        return 4 * _SPIN_FLOATS


def round_flops(method: Method) -> int:
    """Count the flops of one round of `Spin`. A multiply-add is two."""
    dot = method.dot
    terms = LANES * LANES if isinstance(dot, Amx) else 2 if isinstance(dot, I8mm) else 1
    return 2 * _chains(method) * LANES * terms * dot.term_inputs


@cache
def spinner(method: Method) -> int:
    @primitive(types.void, types.int64, FLOATS)
    def emit(builder: Builder, *arguments: Value) -> None:
        builder.call(chains_function(builder.module, method), arguments)

    def spin(rounds: int, values: Floats) -> None:
        emit(rounds, values)

    return specialised(spin, method.key, method.format, method.dot)


def chains_function(module: ir.Module, method: Method) -> ir.Function:
    shape = ir.FunctionType(ir.VoidType(), [I64, ir.FloatType().as_pointer()])
    function = ir.Function(module, shape, f"chains_{method.key}")
    function.attributes.add("noinline")
    target.enable(function, method.dot.features)
    builder = Builder(function.append_basic_block())
    _emit_chains(builder, method, *function.args)
    builder.ret_void()
    return function


def _chains(method: Method) -> int:
    """Return enough chains to fill the multipliers, and few enough for the registers."""
    if isinstance(method.dot, Amx):
        return 4
    return 12 if method.dot.instruction_set == "avx512" else 6


def _emit_chains(builder: Builder, method: Method, rounds: Value, values: Value) -> None:
    format, dot, _ = method
    if isinstance(dot, Amx):
        with thread_set_up(builder, dot, I64(LANES)), loop(builder, I64(0), rounds):
            for chain in range(_chains(method)):
                dot.run(builder, "tdpbsud", chain, 4, 5)
        return
    lanes = INTS16 if format.precision.peak or format.fields == 2 else FLOATS16
    x = builder.load(builder.bitcast(values, lanes.as_pointer()), align=1)
    first = builder.bitcast(values, dot.sums.as_pointer())
    places = [builder.gep(first, [I64(1 + chain)]) for chain in range(_chains(method))]
    chains = [cgutils.alloca_once_value(builder, builder.load(place, align=1)) for place in places]
    operand = cgutils.alloca_once_value(builder, x)
    with loop(builder, I64(0), rounds, 4):
        for chain in chains:
            w, sums = builder.load(operand), builder.load(chain)
            w = dot.each_register(
                builder, partial(dot.hidden, builder), w
            )  # LLVM sees a new value.
            if isinstance(dot, I8mm):
                sums = dot.accumulate(builder, dot.MATRICES, sums, *[cast(builder, w, I8)] * 2)
            elif dot.name == "smlal":
                sums = dot.each_register(builder, partial(_smlal_twice, builder, dot), sums, w)
            else:
                sums = dot.add(builder, format, sums, w, w, 0)
            builder.store(sums, chain)
            builder.store(w, operand)
    for chain, place in zip(chains, places, strict=True):
        builder.store(builder.load(chain), place, align=1)


def _smlal_twice(builder: Builder, dot: Dot, sums: Value, w: Value) -> Value:
    """Add a term's products, without the shuffles that tiles need to pair them."""
    for half in (range(4), range(4, 8)):
        factor = builder.sext(pick(builder, cast(builder, w, I16), half), sums.type)
        sums = dot.hidden(builder, builder.add(sums, builder.mul(factor, factor)))
    return sums
