"""`cpuinfer serve` serves the models over HTTP."""

import argparse
from contextlib import ExitStack

from cpuinfer.cli.flags import add_positional_model, add_settings, read_settings
from cpuinfer.cli.running import add_rank_flags
from cpuinfer.mpi.world import World
from cpuinfer.server.config import ServerConfig
from cpuinfer.terminal import notice
from cpuinfer.vllm_options import ALWAYS_TRUE, IGNORED, IGNORED_OPTIONS, IGNORED_SWITCHES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_positional_model(parser)
    add_settings(parser, ServerConfig, also={"quantization": ("-q",)})
    add_rank_flags(parser)
    add_vllm_flags(parser)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    hidden = argparse.SUPPRESS
    for flag in (*ALWAYS_TRUE, *IGNORED_SWITCHES):
        parser.add_argument(flag, dest=flag, action="store_true", default=hidden, help=hidden)
    for flag in IGNORED_OPTIONS:
        parser.add_argument(flag, dest=flag, default=hidden, help=hidden)


def mention_vllm_flags(arguments: argparse.Namespace) -> None:
    for flag, reason in IGNORED.items():
        if flag in arguments:
            notice(f"{flag} is ignored: {reason}.")


def run(arguments: argparse.Namespace, world: World) -> int:
    with ExitStack() as stack:
        with world.together():
            config = read_settings(arguments, ServerConfig)
            if world.rank == 0:
                from cpuinfer.server.service import Service

                service = stack.enter_context(Service(config))
        if world.rank == 0:
            mention_vllm_flags(arguments)

        from cpuinfer.loading.start import start_models

        with start_models(config, world, preload=["cpuinfer.server.lifecycle"]) as models:
            if models is not None:
                service.run(models)
    return 0
