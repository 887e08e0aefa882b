"""Which experts a row goes to, and with what weights."""

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.experts.dispatch import Routes
from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.functions import INFINITY, exp, load_until, times_sigmoid
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, as_floats, as_ints, helper, present
from cpuinfer.kernels.simd.vectors import at_least, largest, load, splat, store, total


class SelectExperts(Operation):
    """Choose the experts of the highest ranks, ties to the lowest id, and weigh them by score.

    A softmax is ranked by its logits, and a sigmoid by its score plus the correction.
    If `normalize`, the chosen scores are summed from the highest rank down.
    """

    logits: Rows
    routes: Routes
    normalize: bool
    epsilon: float
    sigmoid: bool
    correction: Floats  # [experts], padded to whole vectors; or none.
    factors: Floats  # [experts]: what a weight is multiplied by, last of all.
    groups: int
    open_groups: int  # Only so many may be chosen from,
    group_best: int  # ranked by the sum of so many of their experts' ranks.

    def tasks(self, threads: int) -> int:
        return row_tasks(self.logits)

    def run(self, task: int, scratch: Bytes) -> None:
        routes, room = self.routes, self.routes.experts + LANES
        scores = as_floats(scratch)
        ranks, group_ranks, best = scores + room, scores + 2 * room, as_ints(scores + 3 * room)
        for index in task_rows(self.logits, task):
            divisor = _score(self, row(self.logits, index), scores, ranks)
            if self.open_groups < self.groups:
                _close_groups(self, ranks, group_ranks, best)
            _highest(ranks, routes.experts, routes.chosen, best)
            if self.normalize:
                chosen_sum = np.float32(0)
                for place in range(routes.chosen):
                    chosen_sum += scores[best[place]]
                divisor = chosen_sum + self.epsilon * divisor
            for place in range(routes.chosen):
                expert, route = best[place], index * routes.chosen
                for other in range(routes.chosen):
                    route += best[other] < expert
                routes.expert[route] = expert
                routes.weight[route] = scores[expert] / divisor * self.factors[expert]

    def scratch_bytes(self) -> int:
        return 4 * 4 * (self.routes.experts + LANES)


@helper
def _score(op: SelectExperts, logits: Floats, scores: Floats, ranks: Floats) -> np.float32:
    """Write a row's scores and ranks, and return what the scores are yet to be divided by."""
    experts = op.routes.experts
    if op.sigmoid:
        for start in range(0, experts, LANES):
            score = times_sigmoid(splat(1.0), load(logits, start))
            store(scores, start, score)
            if present(op.correction):
                score = score + load(op.correction, start)
            store(ranks, start, score)
        return np.float32(1)
    peaks, sums = splat(-INFINITY), splat(0.0)
    for start in range(0, experts, LANES):
        store(ranks, start, load_until(logits, start, experts, -INFINITY))
        peaks = at_least(peaks, load(ranks, start))
    for start in range(0, experts, LANES):
        store(scores, start, exp(load(ranks, start) - largest(peaks)))
        sums = sums + load(scores, start)
    return total(sums)


@helper
def _close_groups(op: SelectExperts, ranks: Floats, group_ranks: Floats, best: Ints) -> None:
    size = op.routes.experts // op.groups
    for group in range(op.groups):
        members = ranks + group * size
        _highest(members, size, op.group_best, best)
        group_ranks[group] = 0
        for place in range(op.group_best):
            group_ranks[group] += members[best[place]]
    _highest(group_ranks, op.groups, op.groups, best)
    for place in range(op.open_groups, op.groups):
        for expert in range(best[place] * size, (best[place] + 1) * size):
            ranks[expert] = -INFINITY


@helper
def _highest(values: Floats, count: int, wanted: int, best: Ints) -> None:
    """Write the indices of the highest values, from the top. They are distinct even for NaNs."""
    for index in range(count):
        place, value = min(index, wanted), values[index]
        while place and value > values[best[place - 1]]:
            best[place] = best[place - 1]
            place -= 1
        best[place] = index
