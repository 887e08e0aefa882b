"""`cpuinfer pull` fills the caches. It takes `serve`'s flags, so one command line does for both."""

import argparse

from cpuinfer.cli import serve
from cpuinfer.cli.flags import read_settings
from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.world import World
from cpuinfer.server.config import ServerConfig
from cpuinfer.terminal import notice

add_arguments = serve.add_arguments


def run(arguments: argparse.Namespace, world: World) -> int:
    with world.together():
        config = read_settings(arguments, ServerConfig)

    from cpuinfer.kernels.runtime.cache import cache_folder, is_writable
    from cpuinfer.kernels.simd.target import cpu_name
    from cpuinfer.loading.start import pull

    with world.together():
        if not is_writable():
            raise CpuinferError(f"{cache_folder()} cannot be written; XDG_CACHE_HOME moves it")
    pull(config, world)
    if world.rank == 0:
        notice(f"{config.model} is ready to start offline, with kernels for {cpu_name()}.")
    return 0
