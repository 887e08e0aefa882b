import errno
import sys

import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.matmul.dots import DOTS, Dot, usable_dots
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.kernels.matmul.integer_dots import WideningBytes
from cpuinfer.kernels.runtime import cache
from cpuinfer.kernels.simd import target
from cpuinfer.loading.start import start
from cpuinfer.model.checks import autotune, selftest
from cpuinfer.mpi.world import World
from tests.support.runners import pool

W8A8 = FORMATS["w8a8"]
BASIC = usable_dots(W8A8)[0]

# In place of a trial: it does what the instruction's name says, and leaves a line in a log.
TRIAL = """
import os, sys
name = sys.argv[3].split("_")[1]
print(name, file=open(sys.argv[1], "a"), flush=True)
if name in ("illegal", "killed"):
    os.kill(os.getpid(), 4 if name == "illegal" else 9)
print({"fast": 3.0, "faster": 4.0, "slow": 0.8, "wrong": '"it fails the known-answer test"'}[name])
"""


@pytest.fixture
def cpu_with(tmp_path, monkeypatch):
    """Gives the CPU further instructions. Returns a function that lists the trials so far."""

    def install(*names):
        dots, log = [BASIC, *(Dot(name, BASIC.instruction_set) for name in names)], tmp_path / "log"
        monkeypatch.setattr(autotune, "usable_dots", lambda own: dots if own == W8A8 else dots[:1])
        monkeypatch.setattr(autotune, "_COMMAND", [sys.executable, "-c", TRIAL, log])
        monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "kernels" / "cpu")
        monkeypatch.setattr(autotune, "answer", lambda *_: None)  # Or it would compile into there.
        log.touch()
        return lambda: log.read_text().split()

    return install


def test_the_fastest_that_passes_is_chosen_and_remembered(cpu_with):
    tried, warnings = cpu_with("fast", "illegal", "faster", "wrong"), []
    assert (
        f"w8a8 {BASIC.name} or fast or illegal or faster or wrong (untried)" in autotune.describe()
    )
    assert [autotune.choose(W8A8, pool(), warnings.append).name for _ in range(2)] == ["faster"] * 2
    assert tried() == ["fast", "illegal", "faster", "wrong"]
    assert warnings == 2 * [
        "this CPU's illegal is passed over for w8a8: its trial died of SIGILL",
        "this CPU's wrong is passed over for w8a8: it fails the known-answer test",
    ]
    assert "w8a8 faster (illegal failed) (wrong failed)" in autotune.describe()


def test_a_slower_instruction_is_left_without_a_word(cpu_with):
    cpu_with("slow")
    assert autotune.choose(W8A8, pool(), pytest.fail) == BASIC


def test_a_trial_that_was_killed_or_whose_verdict_is_damaged_runs_again(cpu_with, tmp_path):
    tried, warnings = cpu_with("killed", "fast"), []
    autotune.choose(W8A8, pool(), warnings.append)
    (verdict,) = tmp_path.rglob("*_fast_*")
    verdict.write_bytes(verdict.read_bytes().replace(b"3.0", b"0.3"))
    assert autotune.choose(W8A8, pool(), warnings.append).name == "fast"
    assert tried() == ["killed", "fast"] * 2 and len(warnings) == 2


def test_an_instruction_can_be_forced_by_name(cpu_with, monkeypatch):
    tried = cpu_with("slow", "fast")
    monkeypatch.setenv("CPUINFER_DOT", "slow")
    assert autotune.choose(W8A8, pool(), pytest.fail).name == "slow" and not tried()
    monkeypatch.setenv("CPUINFER_DOT", "amx2")
    with pytest.raises(CpuinferError, match=r"CPUINFER_DOT must be one of fast, slow, .*'amx2'"):
        autotune.choose(W8A8, pool(), pytest.fail)


def test_a_real_trial_passes_a_right_instruction(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "kernels" / "cpu")
    assert autotune._verdict(W8A8, BASIC) > 0


class Saturating(WideningBytes):
    """Its sums of 16 bits cannot hold whole bytes."""

    def takes(self, format):
        return format == W8A8


def test_a_trial_fails_a_wrong_instruction():
    wrong = Saturating("wrong", target.instruction_set())
    assert autotune.try_dot(W8A8, wrong, pool()) == "it fails the known-answer test"


@pytest.mark.parametrize(
    ("cpu", "features", "dtype", "formats", "faster"),
    [
        ("znver4", {"avx512vnni", "avx512bf16"}, "bf16", ["bf16"], ["w16a16", "w8a8"]),
        ("sapphirerapids", {"avx512vnni", "avx512bf16"}, "fp16", ["fp16"], ["w8a8"]),
        ("znver4", {"avx512vnni", "avx512bf16"}, "int8", ["int8"], ["w8a8"]),
        ("znver4", {"avx512vnni", "avx512bf16"}, "int4", ["int4", "int8"], []),
        ("znver4", {"avx512vnni", "avx512bf16"}, "w8a8", ["w8a8", "int8"], []),
        ("znver4", {"avx512vnni", "avx512bf16"}, "bf16", ["given-fp8", "bf16"], []),
        ("znver4", {"avx512vnni", "avx512bf16"}, "fp16", ["Q4_K", "fp16"], []),
        ("skylake-avx512", set(), "bf16", ["bf16"], []),
        ("skylake-avx512", set(), "fp16", ["given-int4", "fp16"], ["w8a8"]),
    ],
)
def test_a_faster_dtype_is_named_only_where_there_is_one(
    monkeypatch, tmp_path, cpu, features, dtype, formats, faster
):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(target, "cpu_name", lambda: cpu)
    monkeypatch.setattr(target, "instruction_set", lambda: "avx512")
    monkeypatch.setattr(target, "features", lambda: frozenset(features))
    assert autotune.faster_dtypes(dtype, formats) == faster


def test_amx_is_left_alone_if_linux_refuses_it(monkeypatch):
    (amx,) = (dot for dot in DOTS if dot.name == "amx")
    monkeypatch.setattr(target, "instruction_set", lambda: "avx512")
    monkeypatch.setattr(target, "features", lambda: frozenset(amx.features))
    for granted in (True, False):
        monkeypatch.setattr(target, "amx_granted", lambda granted=granted: granted)
        assert (amx in usable_dots(W8A8)) == granted


def test_a_full_cache_disk_serves_with_one_notice(tiny_model, monkeypatch, capsys):
    def full(name, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "write", full)
    monkeypatch.setattr(selftest, "sources_digest", lambda: "never-checked")
    config = EngineConfig(model=str(tiny_model), kv_cache_dtype="int8")
    with start(config, World.solo(), quiet=True) as loaded:
        assert loaded.fingerprint
    assert capsys.readouterr().err.count("cannot be written (No space left on device)") == 1


def test_a_paired_name_selects_the_nearest_type_with_a_notice(tiny_model, capsys):
    def fingerprint(dtype):
        with start(EngineConfig(model=str(tiny_model), dtype=dtype), World.solo()) as loaded:
            return loaded.fingerprint

    assert fingerprint("bf16_fp16") == fingerprint("w16a16")
    assert capsys.readouterr().err.count("--dtype bf16_fp16 selects w16a16") == 1
