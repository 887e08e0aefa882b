"""`--weight-cache-dir`: later starts pack nothing, and no file changes a bit."""

import errno
import os
import re
import subprocess
from pathlib import Path

import pytest

from cpuinfer import LLM, SamplingParams
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.loading.start import pull, start
from cpuinfer.model.weights.loader import Loader
from cpuinfer.mpi.world import World
from tests.checkpoint.cases.plain import QWEN3_MOE
from tests.checkpoint.checks import refused
from tests.checkpoint.reference import random_model
from tests.disk.test_kv_cache import run_jobs
from tests.support.memory import with_memory
from tests.support.serving import wait_until
from tests.support.tiny import write_llama, write_tokenizer

PARAMS = SamplingParams(temperature=0, max_tokens=8, logprobs=1, ignore_eos=True)


def answer(model, world=None, **settings):
    with start(EngineConfig(str(model), **settings), world or World.solo(), quiet=True) as loaded:
        loaded.engine.add(loaded.engine.request(range(40), PARAMS))
        tokens = []
        while loaded.engine.busy:
            tokens += [update.tokens for update in loaded.engine.step()]
        return tokens


@pytest.fixture
def packings(monkeypatch):
    calls, fill = [], Loader.fill

    def counted(self, pool, advance):
        calls.extend(["packed"] * any("model." in str(entry) for entry in self.layout))
        fill(self, pool, advance)

    monkeypatch.setattr(Loader, "fill", counted)
    return calls


def test_pull_fills_it_and_a_start_maps_it(tiny_model, tmp_path, packings):
    expected = answer(tiny_model)
    pull(EngineConfig(str(tiny_model), weight_cache_dir=str(tmp_path)), World.solo())
    (file,) = tmp_path.glob("*.weights")
    packings.clear()
    assert answer(tiny_model, weight_cache_dir=tmp_path) == expected
    with LLM(tiny_model, quiet=True, weight_cache_dir=tmp_path, kv_cache_dtype="int8"):
        assert re.search(rf"r--s .* {file}", Path("/proc/self/maps").read_text())
    assert not packings


def test_other_weights_types_and_ranks_get_files_of_their_own(tiny_model, tmp_path):
    other = write_llama(tmp_path / "other", edit=lambda t: t["lm_head.weight"].__imul__(2))
    for model, dtype in ((tiny_model, "fp16"), (tiny_model, "int8"), (other, "fp16")):
        assert answer(model, dtype=dtype, weight_cache_dir=tmp_path) == answer(model, dtype=dtype)
    job = {"model": str(tiny_model), "weight_cache_dir": str(tmp_path)}
    assert run_jobs(tmp_path, 2, [job, job]) == run_jobs(tmp_path, 1, [job, job])
    assert len(list(tmp_path.glob("*.weights"))) == 5


@pytest.mark.parametrize("damage", [lambda data: b"\xff" + data[1:], lambda data: data[:-4096]])
def test_a_damaged_file_is_made_again(tiny_model, tmp_path, damage):
    expected = answer(tiny_model, weight_cache_dir=tmp_path)
    (file,) = tmp_path.glob("*.weights")
    whole = file.read_bytes()
    file.unlink()
    file.write_bytes(damage(whole))
    assert answer(tiny_model, weight_cache_dir=tmp_path) == expected
    assert file.read_bytes() == whole


def test_overwriting_a_file_in_use_stops_the_model(tiny_model, tmp_path):
    with LLM(tiny_model, quiet=True, weight_cache_dir=tmp_path) as llm:
        expected = llm.generate("a", PARAMS)[0].outputs
        (file,) = tmp_path.glob("*.weights")
        file.chmod(0o644)
        writer = subprocess.Popen(["cp", tiny_model / "config.json", file])

        def stops():
            try:
                assert llm.generate("a", PARAMS)[0].outputs == expected
            except CpuinferError as error:
                return str(error)

        assert f"{file} was modified" in wait_until(stops)
    writer.wait()


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    random_model(QWEN3_MOE | {"num_experts": 32, "moe_intermediate_size": 512}).save_pretrained(
        folder
    )
    return write_tokenizer(folder)


def short_of_experts(mixture):
    """Memory for all but half of the experts."""
    with pytest.raises(CpuinferError) as error:
        answer(mixture, with_memory(0))
    return int(re.search(r"([\d,]+) bytes", str(error.value))[1].replace(",", "")) - 6 * 10**6


def test_experts_that_do_not_fit_stay_on_disk_with_their_bits(mixture, tmp_path, capfd):
    memory = short_of_experts(mixture)
    with refused("Not enough memory", "--weight-cache-dir DIR, which takes 13 MB"):
        answer(mixture, with_memory(memory))
    assert answer(mixture, with_memory(memory), weight_cache_dir=tmp_path) == answer(mixture)
    assert "13 MB of experts do not fit in memory" in capfd.readouterr().err
    assert answer(mixture, weight_cache_dir=tmp_path) == answer(mixture)
    assert len(list(tmp_path.glob("*.weights"))) == 1


def test_a_full_disk_stops_only_a_model_that_needs_it(mixture, tmp_path, monkeypatch, capfd):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    assert answer(mixture, weight_cache_dir=tmp_path) == answer(mixture)
    assert "No space left" in capfd.readouterr().err
    with refused("--weight-cache-dir", "cannot take", "No space left"):
        answer(mixture, with_memory(short_of_experts(mixture)), weight_cache_dir=tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]
