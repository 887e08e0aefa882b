"""Runs one batch through the model, on every rank, in one native call."""

import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.runtime.slicing import PARTS
from cpuinfer.model.cost import Load, Negligible
from cpuinfer.model.decoder import Network
from cpuinfer.model.draft_head import DraftHead
from cpuinfer.model.run.adapter_slots import AdapterSlots
from cpuinfer.model.run.batch import Draw, Failure, Score, Span, Token
from cpuinfer.model.run.lane import Inputs, Lane
from cpuinfer.model.run.message import StepMessageWriter
from cpuinfer.model.run.portable import joined
from cpuinfer.model.run.sizing import Footprint
from cpuinfer.model.weights.adapter import Adapter
from cpuinfer.model.weights.packed_file import PackedFile
from cpuinfer.mpi.world import World

T = TypeVar("T")

HEAD_LANE = 1  # Of a runner that has a draft head.
_COMMAND = -1  # In place of a lane: the message holds a call, and no batch.
_INITIAL_THREADS = 0  # In a header: each rank keeps the threads that it started with.


class _Header(NamedTuple):
    """The start of a step's message to the other ranks, before its spans."""

    runner: int
    threads: int
    lane: int
    first: int  # Positions in the lane's plan.
    stop: int


_HEADER_WORDS = len(_Header._fields)


class Runner:
    """Executes a model's plan on a batch. Rank 0 calls `run`; the others are inside `follow`."""

    def __init__(
        self,
        network: Network,
        pages: int,
        pool: Pool,
        world: World,
        slots: int = 1,
        more_lanes: Sequence[Lane] = (),
        head: DraftHead | None = None,
    ) -> None:
        """Allocate `pages` of context. No sequence is longer, so none can block the pool."""
        b, limits = network.builder, network.builder.limits
        self.spec = b.spec
        self.number = 0  # Tells it from the other runners of its world.
        self.images = b.images
        self._adapter_plan = b.adapters
        self.adapters = b.adapters and AdapterSlots(
            b.adapters.slots, partial(self._on_all_ranks, Runner._load_adapter)
        )
        self.max_rows = limits.max_rows - limits.image_rows
        self.max_outputs = limits.max_outputs
        self.max_sequences = limits.max_sequences
        self.pages = pages
        self.context_length = min(limits.context_length, pages * PAGE_TOKENS)
        self.groups = b.states.groups(pages, slots)
        self.states = b.states.allocate(pages, slots)
        self.portable = b.states.portable(self.states)
        self._places: dict[int, list[list[tuple[int, int]]]] = {}  # By group, then by rank.
        self.weights_file: PackedFile | None = None  # If kernels read from one.
        weights, buffers, state = footprint_of(network, head)
        self.weight_bytes, self.state_bytes = weights, state(pages, slots)
        self.most_bytes = weights + buffers + self.state_bytes
        self.pool = self._initial_pool = pool
        self._world = world
        self._threads = _INITIAL_THREADS

        within = replace(limits, context_length=self.context_length)
        self.head = head
        self.lanes = [
            Lane(each, StepMessageWriter(each.builder.step, within, self.groups))
            for each in ([network, head.network] if head else [network])
        ]
        self.lanes += more_lanes
        self.plan = self.lanes[0].plan
        sampling = self.plan.operations[len(b.costs) :]
        self.costs = b.costs + [Negligible(type(op).__name__) for op in sampling]
        self._distinct_costs = Counter(c for c in b.costs if not isinstance(c, Negligible))
        self._row_flops = self._flops(0, 2) - self._flops(0, 1) or 1.0

    def cost(self, position: int, tokens: int) -> float:
        """Estimate a span's arithmetic, in rows at the start of a sequence."""
        return 1 + (self._flops(position, tokens) - self._flops(0, 1)) / self._row_flops

    @property
    def threads(self) -> int:
        return len(self.pool.cores)

    @threads.setter
    def threads(self, count: int) -> None:
        self._use_threads(_INITIAL_THREADS if count == len(self._initial_pool.cores) else count)

    @property
    def outputs(self) -> np.ndarray:
        """The last step's rows. The next step overwrites them."""
        return self.lanes[0].outputs

    logits = outputs  # A decoder's outputs are its logits.

    def run(
        self,
        spans: Sequence[Span],
        picks: Sequence[Draw | Score] = (),
        inputs: Inputs | None = None,
        lane: int = 0,
    ) -> list[Token | Failure]:
        """Run a step. `picks` has one for each row of logits, in the spans' order, or is empty."""
        assert len(picks) in (0, sum([span.outputs for span in spans]))
        sampler = self.lanes[lane].sampler
        if not (picks and sampler):
            self.run_part(lane, spans, 0, self.lanes[lane].sampling_start, inputs)
            return []
        sampler.set_picks(picks)
        self.run_part(lane, spans, 0, self.lanes[lane].end, inputs)
        return sampler.results()

    def run_part(
        self, lane: int, spans: Sequence[Span], first: int, stop: int, inputs: Inputs | None = None
    ) -> None:
        """Run a lane from one position to another. Only a step's first part has its batch."""
        shared_stop = min(stop, self.lanes[lane].sampling_start)
        header = _Header(self.number, self._threads, lane, first, shared_stop)
        message = self.lanes[lane].encode(header, spans, inputs or {})
        self._world.send(message)
        self._step(self.lanes[lane], message, first, stop)

    def read_entry(self, group: int, page: int) -> np.ndarray:
        """Return a page or a slot of all ranks, in its portable form."""
        if group not in self._places:
            self._places[group] = self._on_all_ranks(Runner._entry_places, group)
        parts = self._on_all_ranks(Runner._read_entry, group, page)
        return joined(self.portable[group].entry_bytes, parts, self._places[group])

    def write_entry(self, group: int, page: int, entry: np.ndarray) -> None:
        self._on_all_ranks(Runner._write_entry, group, page, entry)

    def follow(self, *others: "Runner") -> None:
        """Do this rank's part of every step that rank 0 runs, of this model or of `others`."""
        runners = {runner.number: runner for runner in (self, *others)}
        while (message := self._world.receive()) is not None:
            header = _Header(*message[:_HEADER_WORDS].tolist())
            runner = runners[header.runner]
            if header.lane == _COMMAND:
                method, arguments = pickle.loads(message[_HEADER_WORDS:].data)
                self._world.answer(method(runner, *arguments))
                continue
            runner._use_threads(header.threads)
            runner._step(runner.lanes[header.lane], message, header.first, header.stop)

    def close(self) -> None:
        self._use_threads(_INITIAL_THREADS)
        if self.weights_file:
            self.weights_file.close()

    def _on_all_ranks(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        """Call a method of this class on every rank, between steps, and return their results."""
        if self._world.size > 1:
            command = pickle.dumps((method, arguments))
            words = np.frombuffer(command + bytes(-len(command) % 4), np.int32)
            header = np.array(_Header(self.number, self._threads, _COMMAND, 0, 0), np.int32)
            self._world.send(np.concatenate([header, words]))
        return self._world.answer(method(self, *arguments))

    def _load_adapter(self, slot: int, adapter: Adapter | None) -> None:
        assert self._adapter_plan
        self._adapter_plan.load(slot, adapter)

    def _entry_places(self, group: int) -> list[tuple[int, int]]:
        return self.portable[group].places()

    def _read_entry(self, group: int, page: int) -> np.ndarray:
        return self.portable[group].read(page)

    def _write_entry(self, group: int, page: int, entry: np.ndarray) -> None:
        self.portable[group].write(page, entry)

    def _step(self, lane: Lane, message: np.ndarray, first: int, stop: int) -> None:
        if first == 0:
            lane.load(message[_HEADER_WORDS:])
        if self.weights_file:
            self.weights_file.check()
        with self._world.stepping():
            # Another host has its own files, whose rows must be checked before rank 0 gets logits.
            reads_end = lane.disk_tables.reads_end * PARTS
            if self._world.rank > 0 and first < reads_end <= stop:
                lane.run(self.pool, first, reads_end)
                lane.disk_tables.check()
                first = reads_end
            lane.run(self.pool, first, stop)
        if self._world.rank == 0:
            lane.disk_tables.check()
            if self.weights_file:
                self.weights_file.check()

    def _use_threads(self, count: int) -> None:
        if count == self._threads:
            return
        self._threads = count
        initial = self._initial_pool
        if self.pool is not initial:
            self.pool.close()
        cores = tuple(islice(cycle(initial.cores), count))
        self.pool = initial if count == _INITIAL_THREADS else Pool(cores, initial.pinned)

    def _flops(self, position: int, tokens: int) -> float:
        load = Load(1, tokens, position)
        return sum(cost.work(load).flops * count for cost, count in self._distinct_costs.items())


def footprint_of(network: Network, head: DraftHead | None) -> Footprint:
    return network.footprint.plus(head.network.footprint) if head else network.footprint
