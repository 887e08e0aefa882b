"""The emulated side of `check`: each MODEL.CASE.json in a folder, then the known answers named."""

import shutil
import sys
from pathlib import Path

from cpuinfer.cb_check.record import compare, read_record
from cpuinfer.cb_check.rig import Rig
from cpuinfer.config import EngineConfig
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.kernels.runtime.cache import cache_folder
from cpuinfer.kernels.simd import target
from cpuinfer.loading.start import start
from cpuinfer.model.checks import selftest
from cpuinfer.model.checks.autotune import choose
from cpuinfer.mpi.world import World
from tests.support.runners import pool


def borrow_kernels():
    """LLVM cannot tell qemu's CPUs apart, so what it compiled for one serves the others."""
    own = cache_folder()
    own.mkdir(parents=True, exist_ok=True)
    for kernel in own.parent.glob(f"{target.cpu_name()}-*/*.kernel"):
        if not (own / kernel.name).exists():
            shutil.copy(kernel, own)


def verifies(path):
    model, case, _ = path.name.split(".")
    record = read_record(path)
    types = {"dtype": record.dtype, "kv_cache_dtype": record.kv_cache_dtype}
    config = EngineConfig(model=path.with_name(model), threads=1, **types)
    with start(config, World.solo(), quiet=True) as loaded:
        rig = Rig(loaded.runner, None, config, loaded.engine.eos_ids, loaded.vision)
        traces = rig.together([sequence.case() for sequence in record.sequences])
    result = compare(case, record, traces)
    name = f"{case} ({choose(FORMATS[record.dtype], pool(1), print).name})"
    print(f"  {name}: {result.status}; {result.evidence}", *result.differences, sep="\n    ")
    return loaded.fingerprint == record.fingerprint and not result.failed


def is_known(case):
    dot = choose(BLOCK_FORMATS[case], pool(1), print) if case in BLOCK_FORMATS else None
    same = selftest.answer(case, pool(1), dot) == selftest.ANSWERS[case]
    print(f"  {case}{f' ({dot.name})' if dot else ''}: {'pass' if same else 'differs'}")
    return same


if __name__ == "__main__":
    assert target.instruction_set() == "neon"
    sys.stdout.reconfigure(line_buffering=True)
    borrow_kernels()
    verdicts = [verifies(path) for path in sorted(Path(sys.argv[1]).glob("*.json"))]
    verdicts += map(is_known, sys.argv[2:])
    sys.exit(not (verdicts and all(verdicts)))
