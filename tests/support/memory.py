from dataclasses import replace

from cpuinfer.mpi.world import World


def with_memory(size):
    """One rank that believes it has `size` bytes."""
    world = World.solo()
    place = world.place
    world.place = lambda threads: replace(place(threads), memory=size)
    return world
