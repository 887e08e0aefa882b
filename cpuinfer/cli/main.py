"""The `cpuinfer` command."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from cpuinfer.cli.flags import Parser
from cpuinfer.cli.running import run_command

# Each is a module here, with `add_arguments(parser)` and `run(arguments, world) -> status`.
COMMANDS = {
    "serve": "Serve a model over an OpenAI-compatible API.",
    "chat": "Chat with a model in the terminal.",
    "run-batch": "Answer a file of requests in OpenAI's batch format.",
    "pull": "Download a model and compile its kernels, for a later start.",
    "bench": "Measure tokens/s beside this machine's limits.",
    "info": "Show the topology, instruction set, MPI library and placement.",
}
_YOUNG_OBJECTS = 100_000  # Between collections, which imports would otherwise set off in vain.


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(_YOUNG_OBJECTS)
    words = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="cpuinfer", description="A CPU-first LLM inference server.")
    parser.add_argument("--version", action="version", version=version("cpuinfer"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    name = parser.parse_args(words[:1]).command
    return run_command(make_parser(name), words[1:], _module(name).run, ["-m", "cpuinfer", name])


def make_parser(name: str) -> Parser:
    parser = Parser(prog=f"cpuinfer {name}", description=COMMANDS[name])
    _module(name).add_arguments(parser)
    return parser


def _module(name: str) -> ModuleType:
    return import_module(f"cpuinfer.cli.{name.replace('-', '_')}")
