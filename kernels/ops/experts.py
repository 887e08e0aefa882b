"""Mixture of experts: choose, group rows by expert, and add the results in order of expert."""

import numpy as np

from cpuinfer.kernels.layout import LANES, ROW_BLOCK
from cpuinfer.kernels.matmul.linear import Blocks
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import INFINITY, exp, load_until
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, Longs, Struct, as_floats, copy
from cpuinfer.kernels.simd.vectors import at_least, fma, largest, load, splat, store, total


class Routes(Struct):
    """A route is one row's visit to one expert. Tables are [row][chosen], by ascending expert."""

    experts: int
    chosen: int
    count: Longs  # [1]
    expert: Ints
    weight: Floats
    slot: Ints  # The route's row among the grouped rows.
    cursor: Ints  # [experts]
    blocks: Blocks


def make_routes(max_rows: int, experts: int, chosen: int) -> Routes:
    routes = max_rows * chosen
    expert, first, rows = allocate((3, experts + routes // ROW_BLOCK), np.int32)
    return Routes(
        experts=experts,
        chosen=chosen,
        count=np.zeros(1, np.int64),
        expert=allocate(routes, np.int32),
        weight=allocate(routes, np.float32),
        slot=allocate(routes, np.int32),
        cursor=allocate(experts, np.int32),
        blocks=Blocks(expert=expert, first=first, rows=rows),
    )


class Route(Operation):
    """Choose the largest logits, ties to the lowest expert, weighted by their softmax."""

    logits: Rows
    routes: Routes
    normalize: bool

    def tasks(self, threads: int) -> int:
        return row_tasks(self.logits)

    def run(self, task: int, scratch: Bytes) -> None:
        routes, experts = self.routes, self.routes.experts
        weights, taken = as_floats(scratch), scratch + 4 * (experts + LANES)
        for index in task_rows(self.logits, task):
            logits, peaks, sums = row(self.logits, index), splat(-INFINITY), splat(0.0)
            for start in range(0, experts, LANES):
                peaks = at_least(peaks, load_until(logits, start, experts, -INFINITY))
            for start in range(0, experts, LANES):
                store(
                    weights,
                    start,
                    exp(load_until(logits, start, experts, -INFINITY) - largest(peaks)),
                )
                sums = sums + load(weights, start)
            for expert in range(experts):
                taken[expert] = False
            chosen_sum = np.float32(0)
            for _ in range(routes.chosen):
                best = -1
                for expert in range(experts):
                    if not taken[expert] and (best < 0 or logits[expert] > logits[best]):
                        best = expert
                taken[best] = True
                chosen_sum += weights[best]
            divisor, route = chosen_sum if self.normalize else total(sums), index * routes.chosen
            for expert in range(experts):
                if taken[expert]:
                    routes.expert[route], routes.weight[route] = expert, weights[expert] / divisor
                    route += 1

    def scratch_bytes(self) -> int:
        return 5 * (self.routes.experts + LANES)


class Group(Operation):
    """Copy each row to its routes' slots, so that an expert's rows are consecutive."""

    x: Rows
    routes: Routes
    out: Rows

    def tasks(self, threads: int) -> int:
        routes, blocks, cursor = self.routes, self.routes.blocks, self.routes.cursor
        routes.count[0] = count = self.x.count[0] * routes.chosen
        for expert in range(routes.experts):
            cursor[expert] = 0
        for route in range(count):
            cursor[routes.expert[route]] += 1
        start = blocks.count = 0
        for expert in range(routes.experts):
            stop = start + cursor[expert]
            for first in range(start, stop, ROW_BLOCK):
                blocks.expert[blocks.count], blocks.first[blocks.count] = expert, first
                blocks.rows[blocks.count] = min(ROW_BLOCK, stop - first)
                blocks.count += 1
            cursor[expert], start = start, stop
        for route in range(count):
            routes.slot[route] = cursor[routes.expert[route]]
            cursor[routes.expert[route]] += 1
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        chosen = self.routes.chosen
        for index in task_rows(self.x, task):
            for route in range(index * chosen, (index + 1) * chosen):
                copy(row(self.out, self.routes.slot[route]), row(self.x, index), self.x.width)


class Combine(Operation):
    """out[:, start:stop] += scale * (the chain of weight * result over a row's routes)."""

    results: Rows
    routes: Routes
    out: Rows
    start: int
    stop: int
    scale: float

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        routes = self.routes
        for index in task_rows(self.out, task):
            out = row(self.out, index)
            for place in range(self.start, self.stop, LANES):
                y = splat(0.0)
                for route in range(index * routes.chosen, (index + 1) * routes.chosen):
                    result = load(row(self.results, routes.slot[route]), place)
                    y = fma(result, routes.weight[route], y)
                store(out, place, y * self.scale + load(out, place))
