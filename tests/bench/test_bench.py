import json
import subprocess
import sys

import pytest

from tests.support.tiny import CONFIG


def bench(model, *flags):
    command = [sys.executable, "-m", "cpuinfer", "bench", str(model), "--rounds", "1", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def test_each_workload_stands_beside_the_limit_that_its_work_implies(tiny_model):
    result = bench(tiny_model, "--batches", "2", "--depth", "0", "--prefill", "100", "--json")
    prefill, decode = json.loads(result.stdout)
    assert (prefill["workload"], decode["workload"]) == ("prefill 100", "decode x2")
    assert 0 < prefill["share_of_limit"] < 1
    (down,) = [kernel for kernel in prefill["kernels"] if kernel["name"] == "Linear 200 x 96"]
    rows = 100 * (CONFIG["num_hidden_layers"] - 1)  # The last layer's MLP gets one row.
    flops = 2 * (rows + 1) * 200 * 96
    assert down["limit_ms"] == pytest.approx(flops / prefill["gflop_per_second"] / 1e6)


def test_an_integer_type_is_held_to_its_own_instruction(tiny_model):
    flags = ("--batches", "1", "--depth", "0", "--prefill", "100", "--json")
    prefill, _ = json.loads(bench(tiny_model, "--dtype", "int8", *flags).stdout)
    ((instruction, rate),) = prefill["gop_per_second"].items()
    (down,) = [kernel for kernel in prefill["kernels"] if kernel["name"] == "Linear 200 x 96"]
    flops = 2 * (100 * (CONFIG["num_hidden_layers"] - 1) + 1) * 200 * 96
    assert down["limit_ms"] == pytest.approx(flops / rate / 1e6)
    assert prefill["bound_by"] in (instruction, "FMA") and 0 < prefill["share_of_limit"] < 1


def test_the_profile_names_kernels_and_a_short_context_skips_a_workload(tiny_model):
    result = bench(tiny_model, "--batches", "1", "--prefill", "0", "--profile")
    assert "Skipping decode x1 at 2048" in result.stderr
    assert all(word in result.stdout for word in ("GB/s", "decode x1", "Attend", "Python"))


def test_a_simulation_says_what_it_is_and_finds_a_tiny_model_too_small_for_64_threads(tiny_model):
    flags = ("--simulate-threads", "64", "--prefill", "100", "--batches", "2", "--depth", "9999")
    result = bench(tiny_model, *flags)
    assert result.stdout.startswith("SIMULATED on 64 threads")
    assert "Skipping decode x2 at 9999" in result.stderr
    prefill, decode = json.loads(bench(tiny_model, *flags, "--json").stdout)
    assert (prefill["workload"], decode["workload"]) == ("prefill 100", "decode x2 at 8")
    assert 0 < decode["simulated_efficiency"] < 0.5
    parts = sum(operation["simulated_ms"] for operation in decode["operations"])
    assert parts == pytest.approx(decode["simulated_ms"])
