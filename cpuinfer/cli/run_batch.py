"""`cpuinfer run-batch`."""

import argparse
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
    from cpuinfer.server.apis.route import Context
    from cpuinfer.server.batch import Line
    from cpuinfer.server.batch_output import BatchOutput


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
    from cpuinfer.server.apis.route import Context
    from cpuinfer.server.batch import read_lines
    from cpuinfer.server.batch_output import BatchOutput
    from cpuinfer.startup import start_models

    with ExitStack() as stack:
        with world.together():
            config = read_settings(arguments, ApiConfig)
            if world.rank == 0:
                mention_vllm_flags(arguments)
                lines = read_lines(Path(arguments.input_file).expanduser())
                output = BatchOutput(Path(arguments.output_file).expanduser())
                stack.callback(output.close)
        if models := stack.enter_context(start_models(config, world)):
            _complete(stack.enter_context(closing(Context.open(config, models))), lines, output)
    return 0


def _complete(context: "Context", lines: list["Line"], output: "BatchOutput") -> None:
    from cpuinfer.server.batch import results

    ids = [line.result_id(context.models.fingerprints) for line in lines]
    output.keep(ids)
    left = [line for line, own_id in zip(lines, ids, strict=True) if own_id not in output.spans]
    if done := len(lines) - len(left):
        terminal.notice(f"Resuming: {done} of {len(lines)} requests already have their results.")
    errors = []
    with terminal.progress("Requests", len(left)) as advance:
        for result in results(context, left):
            output.add(result)
            errors += [result["error"]] if result["error"] else []
            advance(1)
    output.keep(ids)
    summary = f"{len(lines) - len(errors)} of {len(lines)} requests succeeded."
    if errors:
        summary += " " + min(errors, key=lambda error: error["line"])["message"]
    terminal.notice(summary)
