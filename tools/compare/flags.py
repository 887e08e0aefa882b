"""The command line."""

import argparse
import re
from pathlib import Path
from typing import NoReturn

from cpuinfer.config import DEFAULT_MODEL
from cpuinfer.errors import CpuinferError

from .cells import DEFAULT_CELLS
from .engines import EMBEDDERS
from .machine import physical_cores
from .peers import default_cache
from .random_model import CONFIGS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CpuinferError(message)


def parser() -> argparse.ArgumentParser:
    top = _Parser("compare", description="Measure cpuinfer beside other engines.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        style = argparse.ArgumentDefaultsHelpFormatter
        command_parser = commands.add_parser(
            name, help=text, description=text, formatter_class=style
        )
        command_parser.add_argument(
            "--baseline",
            metavar="ENGINE[/DTYPE]",
            help="Give ratios to this, not the fastest peer.",
        )
        command_parser.add_argument(
            "--chart", choices=("png", "svg", "none"), default="png", help="The chart's format."
        )
        command_parser.add_argument(
            "--output",
            metavar="STEM",
            default=f"compare-{name}",
            help="The files' path, without .json, .md or .png.",
        )
        return command_parser

    run = command("run", "Time prefill and decode.")
    _add_engine_flags(run, "cpuinfer,llama.cpp,openvino,transformers", "fp16,int8,int4", rounds=5)
    run.add_argument("--cells", type=_words, default=DEFAULT_CELLS, help="The workloads.")
    run.add_argument(
        "--llama-bench",
        type=_named_path,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="Enter this llama-bench program as the peer NAME.",
    )
    run.add_argument("--steps", type=_count, default=16, help="Decode steps in a sample.")

    serve = command("serve", "Time requests that arrive at random.")
    _add_engine_flags(serve, "cpuinfer,openvino", "fp16", rounds=1)
    add = serve.add_argument
    add("--requests", type=_count, default=24, help="How many arrive.")
    add("--rate", type=_rate, default=0.45, help="Requests a second; inf sends all at once.")
    add("--prompt-tokens", type=_range, default="16-256", help="The range of prompt lengths.")
    add("--output-tokens", type=_range, default="16-96", help="The range of answer lengths.")
    add("--seed", type=int, default=0, help="Seeds the times and lengths.")

    embed = command("embed", "Time a batch of texts of mixed lengths, and one short query.")
    _add_engine_flags(embed, ",".join(kind.name for kind in EMBEDDERS), "fp16,w8a8", rounds=5)
    embed.set_defaults(model="sentence-transformers/all-MiniLM-L6-v2")
    embed.add_argument("--texts", type=_count, default=256, help="How many are in the batch.")

    image = command(
        "image", "Time the first token for an image. --model is a folder of GGUF files."
    )
    _add_engine_flags(image, "cpuinfer,llama.cpp", "auto", rounds=5)
    image.add_argument("--width", type=_count, default=640, help="Of the image.")
    image.add_argument("--height", type=_count, default=480, help="Of the image.")

    report = command("report", "Redraw the table and the chart from samples.")
    report.add_argument("files", type=Path, nargs="+", metavar="JSON")
    return top


def _add_engine_flags(
    command_parser: argparse.ArgumentParser, engines: str, dtypes: str, rounds: int
) -> None:
    add = command_parser.add_argument
    built = " or ".join(CONFIGS)
    add("--model", default=DEFAULT_MODEL, help=f"A Hugging Face name, a folder, or {built}.")
    add("--engines", type=_words, default=engines, help="Each is NAME[:OPTION=VALUE]...")
    add("--dtypes", type=_words, default=dtypes, help="cpuinfer's types, or GGUF's.")
    add("--together", action="store_true", help="Hold all dtypes at once, and interleave them.")
    add("--rounds", type=_count, default=rounds, help="Samples of each engine and workload.")
    add("--threads", type=_count, default=physical_cores(), help="For each engine.")
    add("--prepare", action="store_true", help="Install and convert, but measure nothing.")
    add("--cache", type=Path, default=default_cache(), help="For environments, models and logs.")
    add("--peers-env", type=Path, metavar="FOLDER", help="An environment that has the peers.")
    add("--ipex-env", type=Path, metavar="FOLDER", help="An environment that has IPEX.")


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in text.split(",")))


def _named_path(text: str) -> tuple[str, Path]:
    if not (match := re.fullmatch(r"([\w.-]+)=(.+)", text)):
        raise argparse.ArgumentTypeError(f"must be NAME=PATH, not {text!r}")
    return match[1], Path(match[2]).expanduser()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a number of at least 1, not {text!r}")
    return int(text)


def _rate(text: str) -> float:
    if not re.fullmatch(r"inf|\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"must be a number above 0 or inf, not {text!r}")
    return float(text)


def _range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)-(\d+)", text)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"must be a range such as 16-256, not {text!r}")
    return int(match[1]), int(match[2])
