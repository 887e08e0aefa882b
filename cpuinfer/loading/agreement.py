"""How the ranks of a job load together: in what order, and with a check that they agree."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from cpuinfer.errors import CpuinferError
from cpuinfer.loading.fingerprint import Numerics
from cpuinfer.mpi.world import World


@contextmanager
def first_on_host_goes_first(world: World) -> Iterator[None]:
    """Collective. One rank of each host runs the block first, and the rest find what it cached."""
    if is_first_on_host(world):
        with world.together():
            yield
    else:
        with world.together():
            pass
        yield


def is_first_on_host(world: World) -> bool:
    """Collective. Whether this is the lowest rank on its host."""
    hosts = world.share(socket.gethostname())
    return hosts.index(hosts[world.rank]) == world.rank


def check_agreement(world: World, values: dict[str, object]) -> None:
    """Collective. Refuse to start if any of the named `values` differs between ranks."""
    first, *others = world.share(values)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other[name] != value:
                raise CpuinferError(
                    f"ranks differ in {name}: rank 0 has {value} and rank {rank} has {other[name]}"
                )


def check_same_checkpoint(world: World, numerics: Numerics) -> None:
    check_agreement(world, {"the checkpoint": numerics.digest()[:12]})
