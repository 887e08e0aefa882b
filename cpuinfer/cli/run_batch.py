"""`cpuinfer run-batch` answers a file of requests in OpenAI's batch format."""

import argparse
import gc
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from cpuinfer import terminal
from cpuinfer.cli.flags import add_positional_model, add_settings, read_settings
from cpuinfer.cli.running import add_rank_flags
from cpuinfer.cli.serve import add_vllm_flags, mention_vllm_flags
from cpuinfer.mpi.world import World
from cpuinfer.server.config import ApiConfig

if TYPE_CHECKING:
    from cpuinfer.server.batch.job import BatchJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_positional_model(parser)
    for short, name, text in (
        ("-i", "--input-file", "Requests in OpenAI's batch format, one a line."),
        ("-o", "--output-file", "Their results. Those that it already holds are not run again."),
    ):
        parser.add_argument(short, name, required=True, metavar="FILE", help=text)
    add_settings(parser, ApiConfig, also={"quantization": ("-q",)})
    add_rank_flags(parser)
    add_vllm_flags(parser)


def run(arguments: argparse.Namespace, world: World) -> int:
    from cpuinfer.loading.start import start_models
    from cpuinfer.server.apis.context import Context
    from cpuinfer.server.batch.job import BatchJob

    job = None
    with ExitStack() as stack:
        with world.together():
            config = read_settings(arguments, ApiConfig)
            if world.rank == 0:
                mention_vllm_flags(arguments)
                source = Path(arguments.input_file).expanduser()
                target = Path(arguments.output_file).expanduser()
                job = stack.enter_context(closing(BatchJob(source, target)))
        if any(world.share(bool(job and job.unchecked))):
            _replay_under_earlier_type(job, config, world)
            gc.collect()  # Frees those weights before the next ones load.
        models = stack.enter_context(start_models(config, world))
        if job and models:
            job.run(stack.enter_context(closing(Context.open(config, models))))
    return 0


def _replay_under_earlier_type(job: "BatchJob | None", config: ApiConfig, world: World) -> None:
    """Collective. Checks the job's results in a start of its own, if they need another type."""
    from cpuinfer.loading.start import start_models
    from cpuinfer.server.apis.context import Context
    from cpuinfer.server.batch.replay import earlier_config

    with world.together():
        if (earlier := earlier_config(config, world)) is None:
            return
        if job:
            terminal.notice(f"Checking the saved results against the model in {earlier.dtype}.")
        with start_models(earlier, world, quiet=True) as models:
            if job and models:
                with closing(Context.open(earlier, models)) as context:
                    job.replay(context)
