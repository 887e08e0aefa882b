"""Gathers numbered rows with the real kernels: `gather_program.py ROWS WIDTH UNIT STEPS`.

Rank 0 prints how the ranks gathered, and for each rank a line of its wrong values and its waits.
"""

import ctypes
import sys

import numpy as np

from cpuinfer.kernels.ops.embeddings.layer_inputs import Multiply
from cpuinfer.kernels.runtime.plan import Plan, make_rows
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.model.run.link import connect
from cpuinfer.mpi.world import World


def main(capacity, width, unit, steps):
    world = World.join()
    link, pool, count = connect(world), Pool([0] * 3, pinned=False), np.zeros(1, np.int64)
    bounds = np.array(link.shard.bounds(width, unit), np.int32)
    own = slice(*bounds[world.rank :][:2])
    x, last = (make_rows(capacity, width, count) for _ in range(2))
    # x is changed in place at once, as a norm would, while a slower rank may still be reading it.
    doubling = Multiply(x=x, factor=2.0)
    plan = Plan([*link.gather(x, bounds, True), doubling, *link.gather(last, bounds, False)])
    world.share(None)

    wrong, columns = 0, np.arange(width, dtype=np.float32)
    for step in range(steps):
        world.receive() if world.rank else world.send(np.zeros(1, np.int32))
        rows = count[0] = (capacity - step) % (capacity + 1)
        for index in range(rows):
            x.data[index, own] = last.data[index, own] = columns[own] + (index + step)
        with world.stepping():
            pool.run(plan)
        for index in range(rows):
            expected = columns + (index + step)
            wrong += np.count_nonzero(x.data[index, :width] != 2 * expected)
            if world.rank == 0:
                wrong += np.count_nonzero(last.data[index, :width] != expected)
            else:
                wrong += np.count_nonzero(last.data[index, : own.start])
    world.receive() if world.rank else world.dismiss()

    waits = ctypes.c_int64.from_address(world.native.progress).value / 2
    lines = world.share(f"{wrong} wrong, {waits:g} waits")
    if world.rank == 0:
        print(world.transport, *lines, sep="\n")
    world.leave(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
