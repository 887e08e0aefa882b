"""Runs one batch through the model, on every rank, in one native call."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.runtime.slicing import PARTS
from cpuinfer.model.cost import Load, Negligible
from cpuinfer.model.decoder import Network
from cpuinfer.model.run.batch import Draw, Failure, Score, Span, Token
from cpuinfer.model.run.lane import Lane
from cpuinfer.model.run.message import StepMessageWriter
from cpuinfer.model.run.sampler import Sampler
from cpuinfer.mpi.world import World

_OWN_THREADS = 0  # In an order: each rank keeps the threads that it started with.


class _Order(NamedTuple):
    """What the other ranks are told before a step's spans."""

    runner: int
    threads: int
    lane: int
    first: int  # Positions in the lane's plan.
    stop: int


_ORDER_WORDS = len(_Order._fields)


class Runner:
    """Rank 0 calls `run`; the other ranks are inside `follow`."""

    def __init__(
        self,
        network: Network,
        pages: int,
        pool: Pool,
        world: World,
        slots: int = 1,
        more_lanes: Sequence[Lane] = (),
    ) -> None:
        """`pages` is how much context the pool holds. No sequence is longer, so none can block."""
        b, limits = network.builder, network.builder.limits
        self.spec = b.spec
        self.number = 0  # Tells it from the other runners of its world.
        self.max_rows, self.max_outputs = limits.max_rows, limits.max_outputs
        self.max_sequences = limits.max_sequences
        self.context_length, self.pages = min(limits.context_length, pages * PAGE_TOKENS), pages
        self.groups, self.states = b.states.groups(pages, slots), b.states.allocate(pages, slots)
        weights, buffers, state = network.footprint
        self.weight_bytes, self.state_bytes = weights, state(pages, slots)
        self.most_bytes = weights + buffers + self.state_bytes
        self.pool = self._own_pool = pool
        self._world, self._threads = world, _OWN_THREADS

        within = replace(limits, context_length=self.context_length)
        self._disk_tables = b.disk_tables
        sampling = []
        if network.logits:
            self._sampler = Sampler(network.outputs)
            sampling = self._sampler.operations
        self.lanes = [
            Lane(network, StepMessageWriter(b.step, within, self.groups), sampling),
            *more_lanes,
        ]
        self.plan = self.lanes[0].plan
        self.costs = b.costs + [Negligible(type(op).__name__) for op in sampling]
        self._sampling_parts = len(sampling) * PARTS
        self._distinct_costs = Counter(c for c in b.costs if not isinstance(c, Negligible))
        self._row_flops = self._flops(0, 2) - self._flops(0, 1) or 1.0

    def cost(self, position: int, tokens: int) -> float:
        """A span's arithmetic, in rows at the start of a sequence."""
        return 1 + (self._flops(position, tokens) - self._flops(0, 1)) / self._row_flops

    @property
    def threads(self) -> int:
        return len(self.pool.cores)

    @threads.setter
    def threads(self, count: int) -> None:
        self._use_threads(_OWN_THREADS if count == len(self._own_pool.cores) else count)

    @property
    def outputs(self) -> np.ndarray:
        """The last step's rows. The next step overwrites them."""
        return self.lanes[0].outputs

    logits = outputs  # What a decoder's are.

    def run(
        self, spans: Sequence[Span], picks: Sequence[Draw | Score] = ()
    ) -> list[Token | Failure]:
        """One pick for each row of logits, in the order of the spans, or none at all."""
        assert len(picks) in (0, sum([span.outputs for span in spans]))
        if picks:
            self._sampler.ask(picks)
        self.run_part(0, spans, 0, self.lanes[0].end - (0 if picks else self._sampling_parts))
        return self._sampler.answers() if picks else []

    def run_part(self, lane: int, spans: Sequence[Span], first: int, stop: int) -> None:
        """Run a lane from one position to another. Only a step's first part has its spans."""
        shared_stop = min(stop, self.lanes[lane].end - self._sampling_parts)  # Only rank 0 samples.
        order = _Order(self.number, self._threads, lane, first, shared_stop)
        message = np.array([*order, *self.lanes[lane].messages.encode(spans)], np.int32)
        self._world.send(message)
        self._step(self.lanes[lane], message, first, stop)

    def follow(self, *others: "Runner") -> None:
        """Do this rank's part of every step that rank 0 runs, of this model or of `others`."""
        runners = {runner.number: runner for runner in (self, *others)}
        while (message := self._world.receive()) is not None:
            order = _Order(*message[:_ORDER_WORDS].tolist())
            runner = runners[order.runner]
            runner._use_threads(order.threads)
            runner._step(runner.lanes[order.lane], message, order.first, order.stop)

    def close(self) -> None:
        self._use_threads(_OWN_THREADS)

    def _step(self, lane: Lane, message: np.ndarray, first: int, stop: int) -> None:
        if first == 0:
            lane.messages.words[: len(message) - _ORDER_WORDS] = message[_ORDER_WORDS:]
        with self._world.stepping():
            # Another host has its own files, whose rows must be checked before rank 0 gets logits.
            reads_end = self._disk_tables.reads_end * PARTS
            if self._world.rank > 0 and first < reads_end <= stop:
                lane.run(self.pool, first, reads_end)
                self._disk_tables.check()
                first = reads_end
            lane.run(self.pool, first, stop)
        if self._world.rank == 0:
            self._disk_tables.check()

    def _use_threads(self, count: int) -> None:
        if count != self._threads:
            own, self._threads = self._own_pool, count
            if self.pool is not own:
                self.pool.close()
            self.pool = Pool(tuple(islice(cycle(own.cores), count)), own.pinned) if count else own

    def _flops(self, position: int, tokens: int) -> float:
        load = Load(1, tokens, position)
        return sum(cost.work(load).flops * count for cost, count in self._distinct_costs.items())
