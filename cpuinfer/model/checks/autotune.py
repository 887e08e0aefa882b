"""Chooses each format's instruction: the fastest of those that give the known answer.

A CPU or a hypervisor may announce an instruction that it cannot run, so each is tried in a process
of its own. The verdicts are kept with the compiled kernels.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator

import numpy as np

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import LANES, TASK_ROWS
from cpuinfer.kernels.matmul.dots import Dot, usable_dots
from cpuinfer.kernels.matmul.formats import FORMATS, Format
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.kernels.matmul.linear import Linear
from cpuinfer.kernels.matmul.matrix import make_matrix
from cpuinfer.kernels.matmul.prepare import prepared_width
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.runtime import cache
from cpuinfer.kernels.runtime.compiler import keep, sources_digest
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Plan, make_rows
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.runtime.workers import python_environment
from cpuinfer.kernels.simd import target
from cpuinfer.model.checks.selftest import ANSWERS, answer

Verdict = float | str  # Its speed, as a multiple of the basic instruction's, or why it failed.

_COMMAND = [sys.executable, "-P", "-m", "cpuinfer.model.checks.autotune"]
_PATIENCE_SECONDS = 600  # Enough to compile under an emulator.
_OWN_FAULTS = (signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)
_INPUTS, _PANELS, _ROUNDS = 1024, 16, 20


def choose(format: Format, pool: Pool, warn: Callable[[str], None]) -> Dot:
    basic, *others = usable_dots(format)
    if forced := _forced(format):
        return forced
    if any(_remembered(format, dot) is None for dot in others):
        answer(format.name, pool)  # What the trials share is compiled here, where progress shows.
    verdicts = {dot: _verdict(format, dot) for dot in others}
    for dot, verdict in verdicts.items():
        if isinstance(verdict, str):
            warn(f"this CPU's {dot.name} is passed over for {format.name}: {verdict}")
    return _fastest(basic, verdicts)


def describe() -> Iterator[str]:
    """Yield the instruction here of each format that `--dtype` names, without any trial."""
    for format in FORMATS.values():
        if format.name.startswith("given-"):
            continue
        basic, *others = usable_dots(format)
        verdicts = {dot: _remembered(format, dot) for dot in others}
        known = {dot: verdict for dot, verdict in verdicts.items() if verdict is not None}
        if forced := _forced(format):
            yield f"{format.name} {forced.name}"
        elif len(known) < len(others):
            yield f"{format.name} {' or '.join(dot.name for dot in (basic, *others))} (untried)"
        else:
            failed = [f" ({dot.name} failed)" for dot in known if isinstance(known[dot], str)]
            yield f"{format.name} {_fastest(basic, known).name}{''.join(failed)}"


def faster_dtypes(dtype: str, formats: Collection[str]) -> list[str]:
    """List the dtypes that would prefill much faster here than a model in these formats."""

    if any(f"{name}-a8" in FORMATS for name in formats):
        return ["w8a8"]
    if dtype in ("int4", "w8a8") or set(formats) != {dtype}:
        return []
    # Intel's vdpbf16ps is no faster than its FMAs.
    pairs = dtype in ("fp16", "bf16") and target.cpu_name().startswith("znver")
    candidates = ["w16a16", "w8a8"] if pairs else ["w8a8"]
    return [name for name in candidates if has_faster_dot(name)]


def has_faster_dot(name: str) -> bool:
    """Say whether this CPU has a much faster instruction for a format than all its kind have."""
    verdicts = (_remembered(FORMATS[name], dot) for dot in usable_dots(FORMATS[name])[1:])
    return any(speed is None or (isinstance(speed, float) and speed > 1.3) for speed in verdicts)


def _forced(format: Format) -> Dot | None:
    if not (name := os.environ.get("CPUINFER_DOT")):
        return None
    names = sorted({dot.name for other in FORMATS.values() for dot in usable_dots(other)})
    if name not in names:
        raise CpuinferError(f"CPUINFER_DOT must be one of {', '.join(names)} here, not {name!r}")
    return next((dot for dot in usable_dots(format) if dot.name == name), None)


def _fastest(basic: Dot, verdicts: dict[Dot, Verdict]) -> Dot:
    speeds = {basic: 1.0} | {
        dot: speed for dot, speed in verdicts.items() if isinstance(speed, float)
    }
    return max(speeds, key=speeds.__getitem__)


def _file(format: Format, dot: Dot) -> str:
    return f"{format.name}-{dot.key}-{sources_digest()}.verdict"


def _remembered(format: Format, dot: Dot) -> Verdict | None:
    data = cache.read(_file(format, dot))
    return None if data is None else json.loads(data)


def _verdict(format: Format, dot: Dot) -> Verdict:
    """Return a kept verdict, or run a trial. Only the instruction's own failures are kept."""
    with cache.locked(_file(format, dot)):
        if (verdict := _remembered(format, dot)) is not None:
            return verdict
        try:
            trial = subprocess.run(
                [*_COMMAND, format.name, dot.key],
                env=python_environment(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"its trial did not finish ({type(error).__name__})"
        if -trial.returncode in _OWN_FAULTS:
            verdict = f"its trial died of {signal.Signals(-trial.returncode).name}"
        elif trial.returncode:
            return f"its trial ended with status {trial.returncode}"
        else:
            verdict = json.loads(trial.stdout.splitlines()[-1])
        keep(_file(format, dot), json.dumps(verdict).encode())
        return verdict


def try_dot(format: Format, dot: Dot, pool: Pool) -> Verdict:
    if answer(format.name, pool, dot) != ANSWERS[format.name]:
        return "it fails the known-answer test"
    plans = [_product(format, usable_dots(format)[0]), _product(format, dot)]
    rounds = [[_seconds(plan, pool) for plan in plans] for _ in range(_ROUNDS)]
    basic_seconds, seconds = np.min(rounds, axis=0)
    return float(basic_seconds / seconds)


def _product(format: Format, dot: Dot) -> Plan:
    """Build a product over a block of rows. No instruction's speed depends on their values."""
    method, group = Method(dot.arranged(format), dot), format.group_for(_INPUTS)
    data = allocate((1, _PANELS, method.format.panel_bytes(_INPUTS, group)))
    weights, count = make_matrix(data, _INPUTS, group, method), np.array([TASK_ROWS])
    x = make_rows(TASK_ROWS, prepared_width(weights) or _INPUTS, count)
    data[:] = x.data[:] = 0  # Or all their pages would be one.
    return Plan([Linear(x=x, weights=weights, out=make_rows(TASK_ROWS, _PANELS * LANES, count))])


def _seconds(plan: Plan, pool: Pool) -> float:
    start = time.perf_counter()
    pool.run(plan)
    return time.perf_counter() - start


if __name__ == "__main__":
    tried = (FORMATS | BLOCK_FORMATS)[sys.argv[1]]
    (candidate,) = (dot for dot in usable_dots(tried) if dot.key == sys.argv[2])
    print(json.dumps(try_dot(tried, candidate, Pool([0], pinned=False))))
