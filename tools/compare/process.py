"""The driver's side of a worker."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from cpuinfer.errors import CpuinferError

from .peers import last_line
from .workers.protocol import REPLY


class WorkerError(CpuinferError):
    """A worker has ended. The others can go on."""


class Process:
    def __init__(self, command: list[str], variables: dict[str, str], log: Path) -> None:
        self._log = log
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=variables,
                text=True,
                errors="replace",
            )

    def call(self, *words: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(words), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith(REPLY):
                return json.loads(line.removeprefix(REPLY))
        raise WorkerError(f"it ended with status {self._process.wait()}: {last_line(self._log)}")

    def close(self) -> None:
        """An idle worker ends with its input; a busy one is told to, and then made to."""
        if self._process.returncode is not None:
            return
        try:
            self._process.communicate(timeout=3)
        except subprocess.TimeoutExpired:
            self._process.terminate()
            try:
                self._process.wait(5)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
