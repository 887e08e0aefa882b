"""A plan with buffers of its own, in which a batch can pause while other lanes run."""

from collections.abc import Mapping, Sequence

import numpy as np

from cpuinfer.kernels.runtime.plan import Entry, Plan, Rows
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.runtime.slicing import PARTS, Slice
from cpuinfer.model.cost import Load
from cpuinfer.model.decoder import Network
from cpuinfer.model.run.batch import Span
from cpuinfer.model.run.message import StepMessageWriter
from cpuinfer.model.run.sampler import Sampler

# For estimates of time, in flops: reading a byte of weights, and a pass over one value of a row.
_BYTE_FLOPS, _VALUE_FLOPS = 8, 32

Inputs = Mapping[str, np.ndarray]  # Rows of float32 or int32, by a plan's name for them.


class Lane:
    """Runs a plan between positions, of which each operation has `PARTS`.

    Only a plan without logits may stop inside an operation.
    """

    def __init__(self, network: Network, messages: StepMessageWriter) -> None:
        b = network.builder
        self.messages = messages
        self.max_rows = b.limits.max_rows
        self.sampler = Sampler(network.outputs) if network.logits else None
        self.plan = Plan([*b.operations, *(self.sampler.operations if self.sampler else ())])
        self.end = len(self.plan.operations) * PARTS
        self.sampling_start = len(b.operations) * PARTS  # Only rank 0 goes on from here.
        self.disk_tables = b.disk_tables
        self._outputs = network.outputs
        self._inputs, self._named_outputs = b.inputs, b.outputs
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
        return _filled(self._outputs)

    def output(self, name: str) -> np.ndarray:
        """Return the last batch's rows of a further output."""
        return _filled(self._named_outputs[name])

    def encode(self, header: Sequence[int], spans: Sequence[Span], inputs: Inputs) -> np.ndarray:
        """Return a batch as words: the header, each input's count of rows, spans and inputs."""
        given = [inputs[name] for name in self._inputs if name in inputs]
        counts = [len(inputs.get(name, ())) for name in self._inputs]
        words = np.array([*header, *counts, *self.messages.encode(spans)], np.int32)
        if not given:
            return words
        return np.concatenate([words, *(rows.view(np.int32).ravel() for rows in given)])

    def load(self, words: np.ndarray) -> None:
        """Fill the buffers with a batch that `encode` wrote, after its header."""
        counts, words = words[: len(self._inputs)], words[len(self._inputs) :]
        for rows, count in zip(reversed(self._inputs.values()), counts[::-1].tolist(), strict=True):
            rows.count[0] = count
            if count:
                words, values = np.split(words, [-count * rows.width])
                rows.data.view(np.int32)[:count, : rows.width] = values.reshape(count, -1)
        self.messages.words[: len(words)] = words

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


def _filled(rows: Rows) -> np.ndarray:
    return rows.data[: rows.count[0], : rows.width]
