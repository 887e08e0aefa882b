"""Runs cb_check on worlds of several sizes, and compares their records."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cpuinfer.cb_check.record import Record, compare, read_record
from cpuinfer.cb_check.report import Report
from cpuinfer.cb_check.results import Difference, judge
from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.launcher import launcher_command
from cpuinfer.terminal import notice, progress

_SHARED_SETTINGS = ("model", "tokenizer", "dtype", "kv_cache_dtype", "fingerprint", "target")


def check_worlds(sizes: Sequence[int], flags: Sequence[str], report: Report) -> None:
    """Compare each world with the first. `flags` name the model and the prompts."""
    outputs = []
    with (
        tempfile.TemporaryDirectory() as folder,
        progress("Worlds", len(sizes), enabled=not report.as_json) as advance,
    ):
        for size in sizes:
            outputs.append(_launch(size, flags, Path(folder, f"{size}.json")))
            advance(1)

    first_output, reference = outputs[0]
    settings = first_output["settings"]
    report.settings({name: settings[name] for name in _SHARED_SETTINGS})
    for size, (output, record) in zip(sizes, outputs, strict=True):
        name = f"{size} ranks" if size > 1 else "1 rank"
        copies = output["scenarios"][0]
        joined = output["settings"]["ranks"]
        differences = [Difference(**difference) for difference in copies["differences"]]
        happened = copies["status"] == "pass" and joined == size
        evidence = f"a world of {joined}; {copies['evidence']}"
        report.results.append(judge(f"{name}, three copies", differences, happened, evidence))
        if record and reference and record is not reference:
            traces = [sequence.trace() for sequence in record.sequences]
            result = compare(f"{name} against {sizes[0]}", reference, traces)
            if result.failed and record.fingerprint != reference.fingerprint:
                raise CpuinferError("The model changed between the worlds; run the check again.")
            report.results.append(result)


def _launch(size: int, flags: Sequence[str], path: Path) -> tuple[dict, Record | None]:
    """A world's JSON report, and the record that it leaves if it agrees with itself."""
    program = [sys.executable, "-P", "-m", "cpuinfer.cb_check"]
    words = [*program, *flags, "--json", "--record", str(path)]
    with subprocess.Popen(
        [*launcher_command(size), *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            stdout, stderr = process.communicate()
        finally:
            process.terminate()  # Unlike a kill, this lets the launcher end its ranks.
    for line in stdout.splitlines():
        if line.startswith('{"version"'):
            output = json.loads(line)
            return output, read_record(path) if output["passed"] else None
    *details, cause = stderr.strip().splitlines() or [f"exit status {process.returncode}"]
    for line in details:
        notice(line)
    raise CpuinferError(f"The world of {size} did not finish: {cause.rpartition('error: ')[2]}")
