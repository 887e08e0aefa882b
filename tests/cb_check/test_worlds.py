"""Every weight type with every KV type, on 1, 2 and 3 ranks."""

import json
import sys
from itertools import product

import pytest

from cpuinfer.cb_check import worlds
from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.launcher import launcher_command
from tests.support.checking import check, process
from tests.support.jobs import under_ulimit

TYPES = list(product(["fp16", "bf16", "int8", "int4"], ["fp16", "int8"]))
TYPES += [("w16a16", "int8-dot")]


@pytest.mark.parametrize(("dtype", "kv"), TYPES)
def test_every_scenario_passes(tiny_model, dtype, kv):
    status, found = check("-m", tiny_model, "--dtype", dtype, "--kv-cache-dtype", kv)
    del found["draft model"]
    assert [scenario for scenario in found.values() if scenario["status"] != "pass"] == []
    assert status == 0


@pytest.fixture(scope="module")
def records(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    paths = [folder / f"{dtype}-{kv}.json" for dtype, kv in TYPES]
    for (dtype, kv), path in zip(TYPES, paths, strict=True):
        assert (
            check("-m", tiny_model, "-d", dtype, "--kv-cache-dtype", kv, "--record", path)[0] == 0
        )
    return paths


@pytest.mark.parametrize("ranks", [2, 3])
def test_several_ranks_give_one_ranks_bits(tiny_model, records, tmp_path, ranks):
    lines = [["-m", str(tiny_model), "--verify", str(path)] for path in records]
    lines[-1] += ["--fuzz", 2, "--seed", ranks]
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps(lines))
    program = [sys.executable, "-m", "tests.support.checking", "each", plan]
    done = process(*launcher_command(ranks), *program)
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(r["settings"]["dtype"], r["settings"]["kv_cache_dtype"]) for r in reports] == TYPES
    assert [r for r in reports if not r["passed"] or r["settings"]["ranks"] != ranks] == []


def test_ranks_without_a_window_give_one_ranks_bits(tiny_model, records):
    program = [sys.executable, "-m", "cpuinfer.cb_check", "-m", tiny_model, "--verify", records[0]]
    done = process(*under_ulimit("-v"), *launcher_command(3), *program)
    assert done.returncode == 0, done.stderr
    assert "Ranks gather through MPI, as rank 0 is under ulimit -v" in done.stderr


def test_ranks_launches_the_worlds_and_finds_one_that_differs(tiny_model, monkeypatch):
    read = worlds.read_record

    def spoil_the_third(path):
        record = read(path)
        if record.ranks == 3:
            record.sequences[0].digests[0] = "0" * 16
        return record

    monkeypatch.setattr(worlds, "read_record", spoil_the_third)
    status, found = check("-m", tiny_model, "--ranks", "1,2,3")
    (difference,) = found.pop("3 ranks against 1")["differences"]
    assert (status, difference["position"]) == (1, 75)
    assert [scenario["status"] for scenario in found.values()] == ["pass"] * 4
    assert "2 ranks against 1" in found


def test_a_world_that_cannot_start_gives_its_cause(tmp_path):
    with pytest.raises(CpuinferError, match=r"The world of 1 did not finish: .*config\.json"):
        check("-m", tmp_path, "--ranks", "1,2")
