"""How a model's ranks gather each other's columns: through shared memory, or else through MPI."""

from abc import ABC, abstractmethod

import numpy as np

from cpuinfer.kernels.ops.collectives.mpi_gather import Collective, Exchange, Receive, Send
from cpuinfer.kernels.ops.collectives.shared_memory import Fetch, Meet
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, Rows
from cpuinfer.model.weights.shard import Shard
from cpuinfer.mpi.shared_memory import SharedMemory
from cpuinfer.mpi.world import World


class Link(ABC):
    def __init__(self, world: World) -> None:
        self.shard = Shard(world.rank, world.size)
        self.buffer_bytes = 0

    @abstractmethod
    def gather(self, x: Rows, bounds: np.ndarray, to_all: bool) -> list[Operation]:
        """Return operations that gather x. Rank r has written columns bounds[r]:bounds[r + 1].

        Only a plan's last gather may go to rank 0 alone.
        """


def connect(world: World) -> Link | None:
    """Link the ranks of a world, or return None for one rank. Collective."""
    if world.size == 1:
        return None
    shared_memory = world.shared_memory()
    return SharedMemoryLink(world, shared_memory) if shared_memory else MpiLink(world)


class SharedMemoryLink(Link):
    """Gathers by copying from the others' rows, which they may change once all have fetched."""

    def __init__(self, world: World, shared_memory: SharedMemory) -> None:
        super().__init__(world)
        self._shared_memory = shared_memory
        self._progress = world.native.progress
        self._arrived = allocate(1, np.int64)
        self._arrivals = shared_memory.expose(self._arrived)
        self._sources: dict[Rows, np.ndarray] = {}

    def gather(self, x: Rows, bounds: np.ndarray, to_all: bool) -> list[Operation]:
        if x not in self._sources:
            self._sources[x] = self._shared_memory.expose(x.data)
        sources, rank = self._sources[x], self.shard.rank
        ranks = self.shard.ranks if to_all or rank == 0 else 0
        meet = Meet(
            arrived=self._arrived, arrivals=self._arrivals, spacing=self._arrivals.shape[1],
            ranks=ranks, progress=self._progress,
        )  # fmt: skip
        fetch = Fetch(
            x=x, sources=sources, spacing=sources.shape[1], bounds=bounds, rank=rank, ranks=ranks
        )
        # After a plan's last gather, no rank writes until rank 0 starts another step.
        return [meet, fetch, meet] if to_all else [meet, fetch]


class MpiLink(Link):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        counts, offsets = np.zeros((2, world.size), np.int32)
        self._mpi = Collective(
            rank=world.rank, ranks=world.size, **world.native._asdict(),
            outgoing=None, incoming=None, counts=counts, offsets=offsets,
        )  # fmt: skip

    def gather(self, x: Rows, bounds: np.ndarray, to_all: bool) -> list[Operation]:
        if 2 * x.data.nbytes > self.buffer_bytes:
            outgoing, incoming = both = allocate((2, x.data.size), np.float32)
            self._mpi.set(outgoing=outgoing, incoming=incoming)
            self.buffer_bytes = both.nbytes
        return [
            Send(mpi=self._mpi, x=x, bounds=bounds),
            Exchange(mpi=self._mpi, x=x, bounds=bounds, to_all=to_all),
            Receive(mpi=self._mpi, x=x, bounds=bounds, wanted=to_all or self.shard.rank == 0),
        ]
