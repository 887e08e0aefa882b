"""The `cb_check` command. It exits with 0 if all is equal, 1 if not, and 2 if it cannot tell."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from cpuinfer.cb_check.prompts import DEFAULT_INPUT, DEFAULT_PROMPTS, checked_text, read_prompts
from cpuinfer.cb_check.report import Report
from cpuinfer.cli.flags import Parser, add_settings, read_settings
from cpuinfer.cli.running import add_rank_flags, run_command
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.settings import flag_of

if TYPE_CHECKING:
    from cpuinfer.mpi.world import World

_MODES = ("url", "ranks", "audit", "fuzz", "record", "verify", "reference")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    return run_command(make_parser(), words, run, ["-m", "cpuinfer.cb_check"], error_status=2)


def make_parser() -> Parser:
    parser = Parser(
        prog="cb_check",
        description="Check that batching, caching, threads and ranks change no bit of any logit.",
        epilog="Exit status: 0 if all is equal, 1 if not, 2 if it cannot tell.",
    )
    also = {"model": ("-m",), "tokenizer": ("--token", "-t"), "dtype": ("-d",)}
    add_settings(parser, EngineConfig, skip=("seed",), also=dict(also))
    add_rank_flags(parser)
    add = parser.add_argument
    add("--input", "-i", default=DEFAULT_INPUT, metavar="TEXT", help="The prompt that is shown.")
    add(
        "--prompts",
        type=_path,
        metavar="FILE",
        help="Further prompts: text, JSON Lines or a batch.",
    )
    add("--json", action="store_true", help="Print one JSON object instead of text.")
    add = parser.add_argument_group("instead of the table of scenarios").add_argument
    add("--fuzz", type=_count, metavar="N", help="Run N random schedules.")
    add("--seed", type=int, metavar="S", help="The first schedule's seed. Default: a random one.")
    add("--record", type=_path, metavar="FILE", help="Write a record, for another machine.")
    add("--verify", type=_path, metavar="FILE", help="Compare this machine with a record.")
    add(
        "--audit",
        type=_path,
        nargs=2,
        metavar=("REQUESTS", "RESULTS"),
        help="Check that run-batch's results are the model's answers.",
    )
    add("--reference", action="store_true", help="Report KL and top-1 against transformers.")
    add("--ranks", type=_sizes, metavar="1,2,3", help="Launch these worlds and compare them.")
    add("--url", help="Check this server, or its /v1/embeddings; --model is then a served name.")
    add("--api-key", metavar="KEY", help="The key for --url.")
    return parser


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("expected a file name")
    return Path(text)


def _count(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _sizes(text: str) -> list[int]:
    sizes = list(dict.fromkeys(_count(word) for word in text.replace(",", " ").split()))
    if not sizes:
        raise argparse.ArgumentTypeError("expected rank counts, such as 1,2,3")
    # One size alone is compared with a single rank.
    return sizes if len(sizes) > 1 else sorted({1, *sizes})


def run(arguments: argparse.Namespace, world: "World") -> int:
    report = Report(arguments.json)
    prompts = list(DEFAULT_PROMPTS)
    with world.together():
        _check_modes(arguments, world.size)
        config = read_settings(arguments, EngineConfig)
        checked_text(arguments.input, "--input")
        if arguments.prompts and world.rank == 0:
            prompts = read_prompts(arguments.prompts)

    if arguments.url is not None:
        from cpuinfer.cb_check.remote import Server, check_server

        model = getattr(arguments, "model", None)
        with closing(Server(arguments.url, model, arguments.api_key)) as server:
            report.settings({"url": server.url, "model": server.model})
            report.results += check_server(server, [arguments.input, *prompts], arguments.json)
    elif arguments.ranks:
        from cpuinfer.cb_check.worlds import check_worlds

        check_worlds(arguments.ranks, _flags(arguments), report)
    elif arguments.audit:
        from cpuinfer.cb_check.audit import audit

        requests, results = arguments.audit
        audit(requests, results, config, world, report)
    else:
        from cpuinfer.cb_check.local import check_model

        check_model(arguments, config, prompts, _flags(arguments), world, report)
    return report.finish() if world.rank == 0 else 0


def _check_modes(arguments: argparse.Namespace, ranks: int) -> None:
    modes = [mode for mode in _MODES if getattr(arguments, mode) not in (None, False)]
    if modes and modes[0] in ("url", "ranks", "audit"):
        if len(modes) > 1:
            raise CpuinferError(f"--{modes[0]} cannot be combined with --{modes[1]}.")
        if ranks > 1 and modes[0] != "audit":
            raise CpuinferError(f"--{modes[0]} runs as one process; leave out mpirun and -tp.")
    if "url" in modes:
        for name in _given_settings(arguments):
            if name != "model":
                raise CpuinferError(f"--url cannot set the server's {flag_of(name)}.")
    elif arguments.api_key is not None:
        raise CpuinferError("--api-key is for --url.")
    if arguments.reference and "hf_overrides" in arguments:
        raise CpuinferError("--reference reads config.json as it is; leave out --hf-overrides.")
    if arguments.seed is not None and not arguments.fuzz:
        raise CpuinferError("--seed is for --fuzz.")


def _given_settings(arguments: argparse.Namespace) -> list[str]:
    return [f.name for f in fields(EngineConfig) if f.name in arguments and f.name != "seed"]


def _flags(arguments: argparse.Namespace) -> list[str]:
    """The flags that make another cb_check load the same model and prompts."""
    given = {name: getattr(arguments, name) for name in _given_settings(arguments)}
    if arguments.input != DEFAULT_INPUT:
        given["input"] = arguments.input
    if arguments.prompts:
        given["prompts"] = arguments.prompts
    words = []
    for name, value in given.items():
        if isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        elif isinstance(value, list):
            words += [flag_of(name), *value]
        else:
            text = json.dumps(value) if isinstance(value, dict) else value
            words.append(f"{flag_of(name)}={text}")
    return words
