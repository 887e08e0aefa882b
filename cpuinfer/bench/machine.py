"""This machine's two limits, measured on the threads that run the model."""

import time
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.probes import READ_BYTES, Chains, Read
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, Plan
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.simd import target

_BUFFER_BYTES = 1 << 30  # Well beyond any cache.
_ROUNDS = 100_000
_TASKS_PER_THREAD = 128


class Rates(NamedTuple):
    bytes: float  # Per second.
    flops: float


class Machine:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        buffer = allocate(_BUFFER_BYTES)
        buffer[:] = 1
        self._read = Read(data=buffer, blocks=_BUFFER_BYTES // READ_BYTES)
        # Enough chains to fill the FMA units, and few enough to stay in registers.
        wide = target.instruction_set() == "avx512"
        self._chains = Chains(
            start=np.full(12 * LANES, 0.5, np.float32),
            rounds=_ROUNDS,
            wide=wide,
            count=_TASKS_PER_THREAD * len(pool.cores),
        )
        self._flops = 2 * LANES * (12 if wide else 6) * _ROUNDS * self._chains.count

    def measure(self) -> Rates:
        read = self._read.blocks * READ_BYTES
        return Rates(read / self._seconds(self._read), self._flops / self._seconds(self._chains))

    def _seconds(self, operation: Operation) -> float:
        plan, times = Plan([operation]), []
        for _ in range(3):
            start = time.perf_counter()
            self._pool.run(plan)
            times.append(time.perf_counter() - start)
        return sorted(times)[1]
