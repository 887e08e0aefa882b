"""This machine's limits, measured on the threads that run the model."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from cpuinfer.kernels.matmul.dots import basic_dot
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.ops.probes import READ_BYTES, Read, Spin, round_flops, spinner
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, Plan
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.simd import target

_BUFFER_BYTES = 1 << 30  # Well beyond any cache.
_TASK_FLOPS = 20_000_000
_TASKS_PER_THREAD = 128
FMA = "fma"


class Rates(NamedTuple):
    """The bytes and the operations that the machine manages in a second."""

    bytes: float
    flops: dict[str, float]  # By the name of the instruction.


class Machine:
    def __init__(self, pool: Pool, methods: Iterable[Method]) -> None:
        """Prepare to measure FMAs, and the instructions of these products."""
        self._pool = pool
        buffer = allocate(_BUFFER_BYTES)
        buffer[:] = 1
        self._read = Read(data=buffer, blocks=_BUFFER_BYTES // READ_BYTES)
        floats = Method(FORMATS["fp16"], basic_dot(FORMATS["fp16"], target.instruction_set()))
        self._methods = {instruction(method): method for method in (*methods, floats)}

    def measure(self) -> Rates:
        read = self._read.blocks * READ_BYTES / self._seconds(self._read)
        return Rates(read, {name: self._flops(method) for name, method in self._methods.items()})

    def _flops(self, method: Method) -> float:
        flops = round_flops(method)
        count = _TASKS_PER_THREAD * len(self._pool.cores)
        spin = Spin(function=spinner(method), rounds=_TASK_FLOPS // flops, count=count)
        return flops * spin.rounds * count / self._seconds(spin)

    def _seconds(self, operation: Operation) -> float:
        plan = Plan([operation])
        times = []
        for _ in range(3):
            start = time.perf_counter()
            self._pool.run(plan)
            times.append(time.perf_counter() - start)
        return sorted(times)[1]


def instruction(method: Method) -> str:
    """Name a product's instruction. On Arm, 16-bit products are told from 8-bit ones."""
    dot = method.dot
    return f"{dot.name}16" if dot.instruction_set == "neon" and dot.term_inputs == 2 else dot.name
