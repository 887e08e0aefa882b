"""A real `cpuinfer serve` process on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

START_SECONDS = 240  # The first start on a machine compiles the kernels.


@dataclass
class Server:
    process: subprocess.Popen  # The launcher, if there is one.
    log_path: Path  # Standard output and standard error together.
    url: str = ""
    http: httpx.Client | None = None

    def log(self):
        return self.log_path.read_text(errors="replace")

    def metric(self, name, **labels):
        """The sum of the samples of `vllm:<name>` that have these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        values = [
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no metric {name} with {labels}"
        return sum(values)


def serve_command(model, *flags):
    words = ["--model", model, "--port", 0, *flags]
    return [sys.executable, "-m", "cpuinfer", "serve", *map(str, words)]


def wait_until(condition, seconds=60):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


@contextmanager
def serving(model, *flags, ranks=None, env=None, command=None):
    """Yield a `Server` once it has printed its URL, and leave no process behind.

    `ranks` runs it on that many ranks, `env` adds to the environment, and `command` maps
    the words that would be run to the words to run.
    """
    words = serve_command(model, *flags)
    if ranks is not None:
        from cpuinfer.mpi.launcher import launcher_command

        words = [*launcher_command(ranks), *words]
    with tempfile.NamedTemporaryFile(prefix="cpuinfer-log-") as log:
        process = subprocess.Popen(
            command(words) if command else words,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
        )
        server, family = Server(process, Path(log.name)), [psutil.Process(process.pid)]

        def announced():
            assert process.poll() is None, f"the server exited:\n{server.log()}"
            return re.search(r" at (https?://\S+)\s", server.log())

        try:
            server.url = wait_until(announced, START_SECONDS)[1]
            family += family[0].children(recursive=True)
            with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as server.http:
                yield server
        finally:
            _end(process, family)


def _end(process, family):
    with suppress(psutil.NoSuchProcess):
        family = family + family[0].children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
