"""`--kv-cache-dir`: state survives a restart with its bits, and no fault costs more than time."""

import errno
import json
import os
import platform
import stat
import sys

import pytest

from cpuinfer import LLM, SamplingParams
from cpuinfer.cb_check import local, scenarios
from cpuinfer.config import EngineConfig
from cpuinfer.engine.cache import entry_files
from cpuinfer.loading.start import start
from cpuinfer.model.run.portable import PortableGroup
from cpuinfer.mpi.launcher import launcher_command
from cpuinfer.mpi.world import World
from tests.checkpoint.checks import refused
from tests.checkpoint.gguf.tiny import FILES
from tests.support.checking import check, process
from tests.support.serving import serving, wait_until
from tests.support.tiny import write_llama

PROMPT = [index * index % 251 for index in range(100)]
PARAMS = SamplingParams(temperature=0, max_tokens=20, logprobs=1, ignore_eos=True)
# Pages, windows, latents, index keys, three kinds of recurrent state, and a draft head's keys.
KINDS = ["gemma4", "deepseek-v3", "qwen4-moe", "granite4", "lfm2", "heads/qwen3.5"]


def answer(model, folder, prompt=PROMPT, **settings):
    """A new process's answer, and the tokens that it found cached."""
    with LLM(model, quiet=True, kv_cache_dir=folder, **settings) as llm:
        (result,) = llm.generate(prompt, PARAMS)
    return result.outputs, result.num_cached_tokens


def run_jobs(tmp_path, ranks, jobs, env=None):
    program = [sys.executable, "-m", "tests.disk.program", json.dumps(jobs), tmp_path / "out.json"]
    finished = process(*launcher_command(ranks), *program, env=env)
    assert finished.returncode == 0, finished.stderr
    return json.loads((tmp_path / "out.json").read_text())


@pytest.mark.parametrize(("saving", "reading"), [(1, 3), (2, 1)])
def test_state_is_saved_and_read_on_any_number_of_ranks(tmp_path, saving, reading):
    jobs = [{"model": f"{FILES / kind}.gguf", "kv_cache_dir": str(tmp_path)} for kind in KINDS]
    cold, warm = (run_jobs(tmp_path, ranks, jobs) for ranks in (saving, reading))
    assert [[0, bits] for _, bits in warm] == cold
    assert [cached for cached, _ in warm] == [96] * len(KINDS)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for an x86 CPU")
def test_state_is_read_under_another_cpus_kernels(tmp_path):
    job = {"model": str(FILES / "granite4.gguf"), "kv_cache_dir": str(tmp_path)}
    ((_, bits),) = run_jobs(tmp_path, 1, [job])
    other_cpu = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
    assert run_jobs(tmp_path, 1, [job], other_cpu) == [[96, bits]]


def test_files_are_the_owners_alone_and_keys_cover_the_model(tiny_model, tmp_path):
    folder = tmp_path / "kv"
    expected, _ = answer(tiny_model, folder)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert answer(tiny_model, folder) == (expected, 96)
    longer = [*PROMPT, *expected[0].token_ids, 1]
    assert answer(tiny_model, folder, longer)[1] == 112
    other = write_llama(tmp_path / "other", rope_theta=500.0)
    assert answer(other, folder)[1] == answer(tiny_model, folder, dtype="int8")[1] == 0
    assert answer(tiny_model, folder, kv_cache_dtype="int8")[1] == 0


@pytest.mark.parametrize("damage", ["bit", "cut", "swap", "pipe"])
def test_a_damaged_file_costs_only_time_and_is_saved_again(tiny_model, tmp_path, damage):
    expected, _ = answer(tiny_model, tmp_path)
    files = sorted(tmp_path.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
    data = files[2].read_bytes()
    if damage == "pipe":
        files[2].unlink()
        os.mkfifo(files[2])
    else:
        flipped = bytes([data[0] ^ 1]) + data[1:]
        changed = {"bit": flipped, "cut": data[:-1], "swap": files[3].read_bytes()}
        files[2].write_bytes(changed[damage])
    assert answer(tiny_model, tmp_path) == (expected, 32)
    assert answer(tiny_model, tmp_path) == (expected, 96)


def test_the_least_recently_used_goes_first_and_nothing_foreign(tiny_model, tmp_path):
    foreign, abandoned = tmp_path / "notes.kv", tmp_path / f"{'0' * 64}.{'0' * 16}.part"
    for path in (foreign, abandoned):
        path.write_text("x")
        os.utime(path, (0, 0))
    limit = 18 * 8208  # An answer leaves 7 pages.
    prompts = [[first, *PROMPT[1:]] for first in (1, 2, 1, 3)]
    for prompt in prompts:
        answer(tiny_model, tmp_path, prompt, kv_cache_dir_size=limit)
    assert foreign.exists() and not abandoned.exists()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= limit + 1
    assert [answer(tiny_model, tmp_path, prompts[i])[1] for i in (0, 3, 1)] == [96, 96, 64]


def test_a_full_disk_costs_one_note(tiny_model, tmp_path, monkeypatch, capfd):
    expected, _ = answer(tiny_model, None)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(entry_files, "_checksum", full)
    assert answer(tiny_model, tmp_path) == (expected, 0)
    assert capfd.readouterr().err.count("No space left") == 1 and not list(tmp_path.iterdir())


def test_others_go_on_while_a_prompt_waits_and_a_slow_disk_is_not_read(tiny_model, tmp_path):
    answer(tiny_model, tmp_path)
    config = EngineConfig(str(tiny_model), kv_cache_dir=str(tmp_path))
    with start(config, World.solo(), quiet=True) as model:
        engine = model.engine
        waiting, other = (engine.request(prompt, PARAMS) for prompt in (PROMPT, [1, 2, 3]))
        engine.add(waiting, other)
        assert [update.request for update in engine.step()] == [other]
        assert engine.stats().waiting == 1
        engine.cancel(waiting)
        engine.scheduler.cache.clear()
        engine.scheduler.restart()
        engine.scheduler.disk._readers.shutdown()  # A last read would correct the speed.
        engine.scheduler.disk._bytes_per_second = 1000
        engine.add(engine.request(PROMPT, PARAMS))
        while engine.busy:
            engine.step()
        assert engine.stats().prefix_cache_hits == engine.stats().waiting == 0


def test_a_server_saves_as_it_goes_and_keeps_keys_apart(tiny_model, tmp_path):
    def cached(server, key):
        body = {"prompt": PROMPT, "max_tokens": 1}
        reply = server.http.post("/v1/completions", json=body, headers={"x-api-key": key})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags = ["--kv-cache-dir", tmp_path, "--api-key", "a", "b"]
    with serving(tiny_model, *flags) as server:
        assert cached(server, "a") == 0
        wait_until(lambda: len(list(tmp_path.glob("*.kv"))) == 6)
        server.process.kill()
    with serving(tiny_model, *flags) as server:
        assert [cached(server, "b"), cached(server, "a")] == [0, 96]


def test_settings_that_cannot_work_are_refused(tiny_model, tmp_path):
    (tmp_path / "file").touch()
    with refused("--kv-cache-dir", "file", "File exists"):
        answer(tmp_path / "no model is looked for", tmp_path / "file")
    with refused("--kv-cache-dir", "--no-enable-prefix-caching"):
        answer(tiny_model, tmp_path, enable_prefix_caching=False)


def test_cb_check_catches_an_entry_that_is_not_put_back_whole(tiny_model, monkeypatch):
    def write(self, page, entry, write=PortableGroup.write):
        changed = entry.copy()
        changed[-64:] = 0
        write(self, page, changed)

    monkeypatch.setattr(local, "SCENARIOS", [scenarios.restart])
    assert check("-m", tiny_model)[0] == 0
    monkeypatch.setattr(PortableGroup, "write", write)
    status, found = check("-m", tiny_model)
    assert (status, found["a restart with state on disk"]["status"]) == (1, "differs")
