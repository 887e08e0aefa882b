import json
import platform
from importlib.metadata import version
from pathlib import Path

import pytest

from cpuinfer.cb_check.record import read_record
from cpuinfer.errors import CpuinferError
from tests.support.checking import COMMAND, check, process
from tests.support.tiny import write_llama

# The first release made it, so it has no parts.
COMMITTED = Path(__file__).with_name("tiny.record.json")


def edited(tmp_path, edit):
    record = json.loads(COMMITTED.read_text())
    edit(record)
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(record))
    return path


def test_this_cpu_gives_the_bits_of_the_committed_record(tiny_model):
    status, found = check("-m", tiny_model, "--verify", COMMITTED)
    assert found["against the record"]["differences"] == []
    assert (status, found["against the record"]["status"]) == (0, "pass")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="haswell is an x86 target")
def test_a_record_of_the_hosts_target_verifies_on_another(tiny_model, tmp_path):
    path = tmp_path / "host.json"
    assert check("-m", tiny_model, "--record", path)[0] == 0
    host = read_record(path).target
    other = "broadwell" if host == "haswell" else "haswell"
    env = {"NUMBA_CPU_NAME": other, "NUMBA_CPU_FEATURES": ""}
    done = process(*COMMAND, "-m", tiny_model, "--verify", path, "--json", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["settings"]["target"] == other != host
    assert report["scenarios"][-1]["scenario"] == "against the record"


def test_a_changed_digest_is_located(tiny_model, tmp_path):
    def edit(record):
        record["sequences"][0]["digests"][5] = "0" * 16

    status, found = check("-m", tiny_model, "--verify", edited(tmp_path, edit))
    (difference,) = found["against the record"]["differences"]
    assert (status, difference["sequence"], difference["position"]) == (1, "0 (input)", 75 + 5)


def test_a_record_without_parts_explains_other_bits_as_far_as_it_can(tiny_model, tmp_path):
    with pytest.raises(CpuinferError, match="dtype is int8 here and fp16 there"):
        check("-m", tiny_model, "-d", "int8", "--verify", COMMITTED)
    status, found = check("-m", write_llama(tmp_path, rope_theta=5000.0), "--verify", COMMITTED)
    assert (status, found["against the record"]["status"]) == (1, "differs")
    assert "too old to show" in found["against the record"]["evidence"]


def test_a_record_names_the_part_that_differs_only_when_the_bits_do(tiny_model, tmp_path):
    def nudge(tensors):
        tensors["model.norm.weight"][0] *= 2

    def add_unused(tensors):
        tensors["model.rotary_emb.inv_freq"] = tensors["model.norm.weight"].copy()

    path, commit = tmp_path / "new.json", "c" * 40
    assert check("-m", write_llama(tmp_path / "snapshots" / commit), "--record", path)[0] == 0
    assert (read_record(path).commit, read_record(path).cpuinfer) == (commit, version("cpuinfer"))
    for part, change in {"weights": {"edit": nudge}, "config": {"rope_theta": 5e3}}.items():
        with pytest.raises(CpuinferError, match=rf": {part} is \w+ here and \w+ there\.$"):
            check("-m", write_llama(tmp_path / part, **change), "--verify", path)

    # Other weights, another config and another template, with the same bits.
    alike = write_llama(tmp_path / "alike", edit=add_unused, model_type="mistral")
    status, found = check("-m", alike, "--chat-template", "{{ 1 }}", "--verify", path)
    assert (status, found["against the record"]["status"]) == (0, "pass")
    assert "here and" not in found["against the record"]["evidence"]


def test_a_record_is_replayed_with_its_own_settings(tmp_path):
    model, path = write_llama(tmp_path / "model"), tmp_path / "record.json"
    stretched = {"max_position_embeddings": 200, "rope_scaling": {"type": "dynamic", "factor": 2}}
    flags = ["-d", "int8", "--kv-cache-dtype", "int8", "--max-model-len", 300]
    flags += ["--hf-overrides", json.dumps(stretched)]
    assert check("-m", model, *flags, "--record", path)[0] == 0
    sampling = {"do_sample": True, "temperature": 2.0, "top_k": 2, "repetition_penalty": 1.5}
    sampling["suppress_tokens"] = list(range(128))
    (model / "generation_config.json").write_text(json.dumps(sampling))
    assert check("-m", model, "--verify", path)[0] == 0
    assert check("-m", model, "--dtype", "auto", "--verify", path)[0] == 0


def test_a_record_of_a_folder_asks_for_the_model():
    with pytest.raises(CpuinferError, match="name it with --model"):
        check("--verify", COMMITTED)


def test_a_record_saved_again_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "saved.json"
    path.write_text(COMMITTED.read_text(), "utf-8-sig", newline="\r\n")
    assert read_record(path) == read_record(COMMITTED)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda r: r.update(version=2), "version 2; this cb_check reads version 1"),
        (lambda r: r.pop("format"), "is not a record"),
        (lambda r: r.pop("fingerprint"), "fingerprint: Field required"),
        (lambda r: r.update(sequences=[]), "sequences: List should have at least 1"),
        (lambda r: r["sequences"][1]["digests"].pop(), "sequences.1: .* equally long"),
        (lambda r: r["sequences"][0]["prompt"].append("5"), "sequences.0.prompt.75"),
        (lambda r: r["sequences"][0]["sampling"].update(top_p=2), "top_p must be"),
        (lambda r: r["sequences"][0]["sampling"].update(temperature=1), "needs a seed"),
        (lambda r: r["sequences"][0]["sampling"].update(typical_p=1), "typical_p"),
    ],
)
def test_a_damaged_record_is_refused_with_the_place(tmp_path, edit, cause):
    with pytest.raises(CpuinferError, match=cause):
        read_record(edited(tmp_path, edit))


def test_a_record_that_was_cut_off_is_refused(tmp_path):
    path = tmp_path / "cut.json"
    path.write_text(COMMITTED.read_text()[:900])
    with pytest.raises(CpuinferError, match="not valid JSON"):
        read_record(path)


def test_recording_never_overwrites_another_kind_of_file(tiny_model, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    places = {notes: "is not a record", tmp_path: "regular file", notes / "x": "writable folder"}
    for path, cause in places.items():
        with pytest.raises(CpuinferError, match=cause):
            check("-m", tiny_model, "--record", path)
    assert notes.read_text() == "mine"
