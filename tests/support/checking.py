"""Runs cb_check. As a program: `each|SCENARIO FILE`, with a JSON list of command lines."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

from cpuinfer.cb_check import local, scenarios
from cpuinfer.cb_check.main import make_parser, run
from cpuinfer.mpi.world import World

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "cpuinfer.cb_check"]


def printed(*words, world=None):
    """The status and standard output of cb_check in this process. Usage errors are raised."""
    with redirect_stdout(io.StringIO()) as output:
        status = run(make_parser().parse_args(list(map(str, words))), world or World.solo())
    return status, output.getvalue()


def check(*words):
    """The status, and the JSON report's scenarios by name."""
    status, output = printed(*words, "--json")
    return status, {scenario["scenario"]: scenario for scenario in json.loads(output)["scenarios"]}


def process(*words, env=None):
    return subprocess.run(
        list(map(str, words)),
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
    )


def _each(scenario, path):
    if scenario != "each":
        local.SCENARIOS = [getattr(scenarios, scenario)]
    world = World.join()
    for words in json.loads(Path(path).read_text()):
        print(printed(*words, "--json", world=world)[1], end="", flush=True)
    return world.leave(0, None)[0]


if __name__ == "__main__":
    sys.exit(_each(*sys.argv[1:]))
