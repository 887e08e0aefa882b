"""Measure a start: from launching `cpuinfer serve MODEL` to its first answer, of one token.

By default it is a later start, in alternating pairs with importing Numba and FastAPI. Other flags
go to the server.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from cpuinfer.checkpoint.hub import locate

HERE = Path(__file__).resolve().parents[1]
IMPORTS = "import numba, fastapi"


class Start(NamedTuple):
    seconds: float
    peak_bytes: int  # The sum of each process's most resident memory.
    log: str


def start(words: list[str], checkout: Path = HERE, **environment: str) -> Start:
    command = [sys.executable, "-m", "cpuinfer", "serve", "--port", "0", *words]
    paths = filter(None, (str(checkout), os.environ.get("PYTHONPATH")))
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(paths)}
    started, log = time.perf_counter(), ""
    with subprocess.Popen(
        command, cwd=checkout, env=environment, stderr=subprocess.PIPE, text=True
    ) as server:
        assert server.stderr
        try:
            while not (address := re.search(r" at http://([^\s/]+)", log)):
                if not (line := server.stderr.readline()):
                    sys.exit(f"The server ended:\n{log}")
                log += line
            _ask(address[1])
            return Start(time.perf_counter() - started, _peak_bytes(server.pid), log)
        finally:
            server.terminate()
            server.communicate()


def _ask(address: str) -> None:
    body = json.dumps({"prompt": "Once upon a time", "max_tokens": 1})
    with closing(HTTPConnection(address)) as http:
        http.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        response = http.getresponse()
        answer = response.read().decode()
    if response.status != 200:
        sys.exit(f"The server answered {response.status}: {answer}")


def _peak_bytes(process: int) -> int:
    family = [process, *(child.pid for child in psutil.Process(process).children(recursive=True))]
    statuses = (Path(f"/proc/{member}/status").read_text() for member in family)
    return sum(
        1024 * int(size) for text in statuses for size in re.findall(r"VmHWM:\s*(\d+)", text)
    )


def first_start(words: list[str], checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as empty:
        return start(words, checkout, XDG_CACHE_HOME=empty).seconds


def imports() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", IMPORTS], check=True)
    return time.perf_counter() - started


def compare(start: Callable[[], float], other: Callable[[], float], name: str, pairs: int) -> None:
    ratios = []
    for _ in range(pairs):
        ours, theirs = start(), other()
        ratios.append(ours / theirs)
        print(f"{ours:.2f} s, against {theirs:.2f} s", flush=True)
    print(f"{median(ratios):.2f} times {name} ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int, default=5)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--first", type=Path, metavar="CHECKOUT", help="With empty caches, against this checkout."
    )
    mode.add_argument("--once", action="store_true", help="One start, with its peak memory.")
    arguments, flags = parser.parse_known_args()
    # By its path, since an empty XDG_CACHE_HOME would hide Hugging Face's cache too.
    words = ["--model", str(locate(arguments.model).absolute()), *flags]
    if arguments.once:
        seconds, peak, log = start(words)
        print(f"{log}First answer after {seconds:.2f} s, with a peak of {peak / 1e9:.2f} GB")
    elif arguments.first:
        other = arguments.first.resolve()
        if not (other / "cpuinfer").is_dir():  # Or the installed one would be measured.
            parser.error(f"{other} is not a checkout of cpuinfer")
        ours, theirs = (partial(first_start, words, checkout) for checkout in (HERE, other))
        compare(ours, theirs, f"the first start of {other}", arguments.pairs)
    elif not find_spec("fastapi"):
        parser.error("FastAPI is the yardstick; install it, or put it on PYTHONPATH")
    else:
        start(words)  # Fills the caches.
        compare(lambda: start(words).seconds, imports, f"`{IMPORTS}`", arguments.pairs)


if __name__ == "__main__":
    main()
