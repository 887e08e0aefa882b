"""A plan with buffers of its own, in which a batch can pause while other lanes run."""

from collections.abc import Sequence

import numpy as np

from cpuinfer.kernels.runtime.plan import Entry, Operation, Plan
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.runtime.slicing import PARTS, Slice
from cpuinfer.model.cost import Load
from cpuinfer.model.decoder import Network
from cpuinfer.model.run.message import StepMessageWriter

# For estimates of time, in flops: reading a byte of weights, and a pass over one value of a row.
_BYTE_FLOPS, _VALUE_FLOPS = 8, 32


class Lane:
    """Runs a plan between positions, of which each operation has `PARTS`.

    Only an encoder may stop inside an operation.
    """

    def __init__(
        self, network: Network, messages: StepMessageWriter, sampling: Sequence[Operation] = ()
    ) -> None:
        b = network.builder
        self.messages = messages
        self.max_rows = b.limits.max_rows
        self.plan = Plan([*b.operations, *sampling])
        self.end = len(self.plan.operations) * PARTS
        self._outputs = network.outputs
        self._hidden_size = b.spec.hidden_size
        indices = {cost: index for index, cost in enumerate(dict.fromkeys(b.costs))}
        self._distinct_costs = list(indices)
        self._cost_indices = [indices[cost] for cost in b.costs]
        if not network.logits:
            self._slice = Slice(entry=Entry.array(self.plan.entries))
            self._slice_plan = Plan([self._slice])

    @property
    def outputs(self) -> np.ndarray:
        """The last batch's rows. The next batch overwrites them."""
        outputs = self._outputs
        return outputs.data[: outputs.count[0], : outputs.width]

    def work(self, sequences: int, rows: int) -> list[float]:
        """Estimate each operation's time for a batch, in flops."""
        load = Load(sequences, rows // sequences, 0)
        one_pass = rows * self._hidden_size * _VALUE_FLOPS
        works = (cost.work(load) for cost in self._distinct_costs)
        flops = [max(one_pass, work.flops, work.bytes * _BYTE_FLOPS) for work in works]
        return [flops[index] for index in self._cost_indices]

    def run(self, pool: Pool, first: int, stop: int) -> None:
        """Run the plan from one position to another."""
        while first < stop:
            operation, part = divmod(first, PARTS)
            if part == 0 and stop - first >= PARTS:
                pool.run(self.plan, operation, stop // PARTS)
                first = stop - stop % PARTS
            else:
                stop_part = min(PARTS, part + stop - first)
                entry = Entry.array(self.plan.entries[operation:])
                self._slice.set(entry=entry, first_part=part, stop_part=stop_part)
                pool.run(self._slice_plan)
                first += stop_part - part
