"""Mixture of experts: group rows by expert, and add the results in order of expert."""

import numpy as np

from cpuinfer.kernels.layout import LANES, TASK_ROWS
from cpuinfer.kernels.matmul.linear import ExpertRows
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import times_sigmoid
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, Longs, Struct, copy
from cpuinfer.kernels.simd.vectors import fma, load, splat, store


class Routes(Struct):
    """Each row's visits to experts. Its tables are [row][chosen], by ascending expert."""

    experts: int
    chosen: int
    count: Longs  # [1]
    expert: Ints
    weight: Floats
    slot: Ints  # The route's row among the grouped rows.
    cursor: Ints  # [experts]
    blocks: ExpertRows


def make_routes(max_rows: int, experts: int, chosen: int) -> Routes:
    routes = max_rows * chosen
    expert, first, rows = allocate((3, experts + routes // TASK_ROWS), np.int32)
    return Routes(
        experts=experts,
        chosen=chosen,
        count=np.zeros(1, np.int64),
        expert=allocate(routes, np.int32),
        weight=allocate(routes, np.float32),
        slot=allocate(routes, np.int32),
        cursor=allocate(experts, np.int32),
        blocks=ExpertRows(expert=expert, first=first, rows=rows),
    )


class GroupByExpert(Operation):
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
            for first in range(start, stop, TASK_ROWS):
                blocks.expert[blocks.count], blocks.first[blocks.count] = expert, first
                blocks.rows[blocks.count] = min(TASK_ROWS, stop - first)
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
    """Writes or adds scale * (the chain of weight * result over routes) to out[:, start:stop]."""

    results: Rows
    routes: Routes
    out: Rows
    start: int
    stop: int
    scale: float = 1.0
    add: bool = False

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
                y = y * self.scale
                store(out, place, y + load(out, place) if self.add else y)


class GateSharedExpert(Operation):
    """Multiplies x[:, start:stop] by sigmoid(logits[:, column])."""

    x: Rows
    start: int
    stop: int
    logits: Rows
    column: int

    def tasks(self, threads: int) -> int:
        return row_tasks(self.x)

    def run(self, task: int, scratch: Bytes) -> None:
        for index in task_rows(self.x, task):
            x, logit = row(self.x, index), splat(row(self.logits, index)[self.column])
            weight = times_sigmoid(splat(1.0), logit)
            for place in range(self.start, self.stop, LANES):
                store(x, place, load(x, place) * weight)
