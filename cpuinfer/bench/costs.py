"""The least work that a workload needs: bytes from memory and floating-point operations."""

from collections.abc import Iterator
from typing import NamedTuple

from cpuinfer.bench.machine import Rates
from cpuinfer.kernels.layout import LANES, PAGE_TOKENS
from cpuinfer.kernels.matmul.linear import Linear
from cpuinfer.kernels.ops.attention import Attend
from cpuinfer.kernels.ops.experts import Route
from cpuinfer.kernels.ops.step import KeepOutputs
from cpuinfer.kernels.runtime.plan import Plan


class Step(NamedTuple):
    """`sequences` that each add `tokens` after `depth` others, and get one row of logits."""

    sequences: int
    tokens: int
    depth: int


class Cost(NamedTuple):
    bytes: float = 0
    flops: float = 0

    def seconds(self, rates: Rates) -> float:
        return max(self.bytes / rates.bytes, self.flops / rates.flops)

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.bytes + other.bytes, self.flops + other.flops)


def costs(plan: Plan, step: Step) -> Iterator[tuple[str, Cost]]:
    """A name and a cost for each of this rank's operations. Only products have a cost."""
    rows = step.sequences * step.tokens
    for operation in plan.operations:
        if isinstance(operation, KeepOutputs):
            rows = step.sequences
        if isinstance(operation, Route):
            routes = operation.routes
        if isinstance(operation, Linear):
            weights = operation.weights
            used, matrices = rows, 1.0
            if operation.experts:  # As many experts as even routing would touch.
                matrices = routes.experts * (1 - (1 - routes.chosen / routes.experts) ** rows)
                used *= routes.chosen
            outputs = weights.panels * LANES
            size = matrices * weights.panels * weights.panel_bytes
            yield (
                f"Linear {weights.inputs} x {outputs}",
                Cost(size, 2 * used * weights.inputs * outputs),
            )
        elif isinstance(operation, Attend):
            heads, stop = operation.heads, step.depth + step.tokens
            seen = [
                min(position + 1, operation.window or stop) for position in range(step.depth, stop)
            ]
            size = seen[-1] * operation.cache.page_bytes / PAGE_TOKENS
            flops = 4 * sum(seen) * heads.count * heads.size
            yield "Attend", Cost(step.sequences * size, step.sequences * flops)
        else:
            yield type(operation).__name__, Cost()
