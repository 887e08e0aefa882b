"""`cpuinfer serve`."""

import argparse
from contextlib import ExitStack

from cpuinfer.cli.flags import add_positional_model, add_settings, read_settings
from cpuinfer.cli.running import add_rank_flags
from cpuinfer.mpi.world import World
from cpuinfer.server.config import ServerConfig
from cpuinfer.terminal import notice

# vLLM's flags that are accepted so that its command lines start. The first ask for what happens
# here anyway; the others get a notice.
ALWAYS_TRUE = (
    "--disable-log-requests",
    "--no-enable-log-requests",
    "--disable-uvicorn-access-log",
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--enable-prompt-tokens-details",
    "--enable-tokenizer-info-endpoint",
)
IGNORED_SWITCHES = {
    "--trust-remote-code": "a checkpoint's code is never run",
    "--enforce-eager": "there are no CUDA graphs",
    "--worker-use-ray": "ranks run under MPI",
    "--disable-custom-all-reduce": "nothing is all-reduced",
    "--disable-frontend-multiprocessing": "HTTP is served from the first rank",
}
IGNORED_OPTIONS = {
    "--gpu-memory-utilization": "--kv-cache-tokens sizes the KV pool",
    "--swap-space": "preempted sequences are recomputed",
    "--block-size": "the page size is fixed",
    "--device": "the model runs on the CPU",
    "--distributed-executor-backend": "ranks run under MPI",
    "--tool-call-parser": "the parser is picked from the chat template",
    "--guided-decoding-backend": "grammars are enforced by llguidance",
    "--generation-config": "sampling defaults never come from the checkpoint",
    "--load-format": "the format is detected",
    "--tokenizer-mode": "the tokenizer's kind is detected",
    "--max-log-len": "prompts are never logged",
    "--uvicorn-log-level": "only warnings and errors are logged",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_positional_model(parser)
    add_settings(parser, ServerConfig, also={"quantization": ("-q",)})
    add_rank_flags(parser)
    hidden = argparse.SUPPRESS
    for flag in (*ALWAYS_TRUE, *IGNORED_SWITCHES):
        parser.add_argument(flag, dest=flag, action="store_true", default=hidden, help=hidden)
    for flag in IGNORED_OPTIONS:
        parser.add_argument(flag, dest=flag, default=hidden, help=hidden)


def run(arguments: argparse.Namespace, world: World) -> int:
    with ExitStack() as stack:
        with world.together():
            config = read_settings(arguments, ServerConfig)
            if world.rank == 0:
                from cpuinfer.server.service import Service

                service = stack.enter_context(Service(config))
        if world.rank == 0:
            for flag, reason in (IGNORED_SWITCHES | IGNORED_OPTIONS).items():
                if flag in arguments:
                    notice(f"{flag} is ignored: {reason}.")

        from cpuinfer.startup import start

        with start(config, world) as loaded:
            if loaded is not None:
                service.run(loaded)
    return 0
