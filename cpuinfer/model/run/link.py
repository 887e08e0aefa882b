"""How a model's ranks gather each other's columns: through a window, or else through MPI."""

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
        """Rank r has written columns bounds[r]:bounds[r + 1]. Only a plan's last gather may go to
        rank 0 alone."""


def connect(world: World) -> Link | None:
    """Collective. One rank has no link."""
    if world.size == 1:
        return None
    window = world.window()
    return SharedMemoryLink(world, window) if window else MpiLink(world)


class SharedMemoryLink(Link):
    """Each rank keeps rows of its own, and so may change them in place once all have fetched."""

    def __init__(self, world: World, window: SharedMemory) -> None:
        super().__init__(world)
        self._window, self._progress = window, world.native.progress
        self._own = allocate(1, np.int64)
        self._arrivals = window.expose(self._own)
        self._sources: dict[Rows, np.ndarray] = {}

    def gather(self, x: Rows, bounds: np.ndarray, to_all: bool) -> list[Operation]:
        if x not in self._sources:
            self._sources[x] = self._window.expose(x.data)
        sources, rank = self._sources[x], self.shard.rank
        ranks = self.shard.ranks if to_all or rank == 0 else 0
        meet = Meet(
            own=self._own, arrivals=self._arrivals, spacing=self._arrivals.shape[1], ranks=ranks,
            progress=self._progress,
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
