"""Loops and vectors of any shape, for code that emits LLVM's IR itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from cpuinfer.kernels.simd.native import I32, I64
from cpuinfer.kernels.simd.vectors import Builder, Value


@contextmanager
def loop(builder: Builder, start: Value, stop: Value, unroll: int = 1) -> Iterator[Value]:
    """Emit a counted loop that LLVM unrolls just as often as it is told."""
    before = builder.block
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", start, stop), body, after)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(start, before)
    yield index
    following = builder.add(index, I64(1), flags=["nsw"])
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
    # A loop's metadata starts with itself, which llvmlite can only make after the fact.
    module = builder.module
    node = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (
        node,
        module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.count"), I32(unroll)]),
    )
    branch.set_metadata("llvm.loop", node)
    builder.position_at_end(after)


@contextmanager
def pieces(
    builder: Builder, total: Value, size: Callable[[Value], Value]
) -> Iterator[tuple[Value, Value]]:
    """Loop over (start, count) up to `total`, in pieces of at most `size(what is left)`."""
    cursor = cgutils.alloca_once(builder, I64)
    builder.store(I64(0), cursor)
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    start = builder.load(cursor)
    left = builder.sub(total, start)
    builder.cbranch(builder.icmp_signed(">", left, I64(0)), body, after)
    builder.position_at_end(body)
    most = size(left)
    count = builder.select(builder.icmp_signed("<", left, most), left, most)
    yield start, count
    builder.store(builder.add(start, count), cursor)
    builder.branch(test)
    builder.position_at_end(after)


def moved(builder: Builder, pointer: Value, count: Value, size: int) -> Value:
    """Advance a pointer by `count * size` elements."""
    return builder.gep(pointer, [builder.mul(count, I64(size))])


def cast(builder: Builder, x: Value, element: ir.IntType) -> Value:
    """Reinterpret a vector's bits as a vector of these integers."""
    return builder.bitcast(x, ir.VectorType(element, _bits(x) // element.width))


def pick(builder: Builder, x: Value, lanes: Sequence[int], more: Value = None) -> Value:
    """Shuffle: take these lanes of x, and of `more` behind it."""
    indices = ir.VectorType(I32, len(lanes))(list(lanes))
    return builder.shuffle_vector(x, x if more is None else more, indices)


def joined(builder: Builder, parts: Sequence[Value]) -> Value:
    """Concatenate vectors, whose number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    low, high = joined(builder, parts[:half]), joined(builder, parts[half:])
    return pick(builder, low, range(2 * low.type.count), high)


def by_register(builder: Builder, bits: int, emit: Callable[..., Value], *values: Value) -> Value:
    """Call `emit` on each run of so many bits of the vectors, and join what it returns."""
    count = _bits(values[0]) // bits
    if count == 1:
        return emit(*values)

    def registers(x: Value) -> list[Value]:
        size = x.type.count // count
        return [pick(builder, x, range(index * size, (index + 1) * size)) for index in range(count)]

    return joined(
        builder, [emit(*operands) for operands in zip(*map(registers, values), strict=True)]
    )


def _bits(x: Value) -> int:
    return int(x.type.count * getattr(x.type.element, "width", 32))
