"""Any `llama-bench` program, started once for each sample. Options are its flags."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .protocol import Setup, answer, read_setup

_LONG = 2048  # A shorter sample is the second of two, so that its buffers are warm, as others' are.


class BenchProgram:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._flags = {"fa": 1, **setup.options}
        # llama.cpp's takes a depth, and ik_llama.cpp's a prompt that it does not time.
        self._takes_depth = "--n-depth" in self._output("--help")

    def describe(self) -> dict[str, Any]:
        result = self._run(0, "-p", 0, "-n", 1)
        return {"version": f"llama-bench at {result['build_commit']}", **self._flags}

    def greedy(self, prompt: list[int], steps: int) -> None:
        """It chooses no tokens."""

    def prefill(self, tokens: int) -> float:
        return float(self._run(tokens, "-p", tokens, "-n", 0)["samples_ts"][-1])

    def decode(self, batch: int, depth: int, steps: int) -> float | None:
        if batch > 1:
            return None
        test = (
            ("-n", steps, "-d", depth)
            if self._takes_depth
            else ("-n", 0, "-gp", f"{depth},{steps}")
        )
        return float(steps / self._run(depth, "-p", 0, *test)["samples_ns"][-1] * 1e9)

    def _run(self, tokens: int, *test: str | int) -> dict[str, Any]:
        model = Path(self._setup.model, "model.gguf")
        words = ["-m", model, "-t", self._setup.threads, "-r", 1 if tokens > _LONG else 2, *test]
        for name, value in self._flags.items():
            words += [f"-{name}", value]
        output = self._output(*words, "-o", "json")
        (result,) = json.loads(output[output.index("[\n") :])
        return dict(result)

    def _output(self, *words: object) -> str:
        variables = {name: os.environ[name] for name in os.environ if name.startswith("OMP_")}
        with tempfile.TemporaryDirectory() as home:
            command = [self._setup.program, *map(str, words)]
            done = subprocess.run(
                command, env=variables | {"HOME": home}, stdout=subprocess.PIPE, text=True
            )
        if done.returncode:
            sys.exit(f"{self._setup.program} ended with status {done.returncode}")
        return done.stdout


if __name__ == "__main__":
    answer(BenchProgram(read_setup()))
