"""`batch/out.jsonl` is what release 0.2.0 left when its disk filled up. It is never renewed.

The command was `cpuinfer run-batch`, with `models.FLAGS`, on `batch/in.jsonl`. For
`batch/dated.jsonl` it ran the lines `slow` and `chat` under `DATED_TEMPLATE`, with its clock set
to March 2024.
"""

import json
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from cpuinfer.errors import CpuinferError
from cpuinfer.model.weights.synthetic import noise
from tests.released.batch.models import (
    DATED_TEMPLATE,
    FLAGS,
    write_chat,
    write_embedder,
    write_models,
)
from tests.support.batches import batch_context, read, run_batch

FILES = Path(__file__).with_name("batch")
SOURCE = FILES / "in.jsonl"
*WHOLE, TORN = (FILES / "out.jsonl").read_bytes().splitlines(keepends=True)
SAVED = {json.loads(line)["custom_id"]: line for line in WHOLE}
SUCCEEDED = {name: line for name, line in SAVED.items() if not json.loads(line)["error"]}
# The command itself loads the type of that time for its check; a test in this process names it.
SETTINGS = {"dtype": "bf16"}
SETTINGS |= {"embedding_model": "embedder", "rerank_model": "reranker", "max_model_len": 256}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture(scope="module")
def context(folder):
    with chdir(folder), batch_context("chat", **SETTINGS) as context:
        yield context


@pytest.fixture
def target(tmp_path):
    return Path(shutil.copy(FILES / "out.jsonl", tmp_path))


def unchanged(target):
    lines = target.read_bytes().splitlines(keepends=True)
    return {name for name, line in SUCCEEDED.items() if line in lines}


def assert_refused(context, source, target, cause):
    before = target.read_bytes()
    with pytest.raises(CpuinferError, match=cause):
        run_batch(context, source, target)
    assert target.read_bytes() == before


def test_the_same_command_resumes_and_keeps_every_byte(folder, target):
    assert not TORN.endswith(b"\n") and len(SUCCEEDED) == 14 < len(SAVED)
    command = [sys.executable, "-m", "cpuinfer", "run-batch", *FLAGS, "-i", SOURCE, "-o", target]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0 and "16 of 18 requests succeeded" in run.stderr, run.stderr
    assert "Resuming: 14 of 18" in run.stderr
    banner = run.stderr.partition("Resuming")[0]
    bodies = [json.loads(line)["response"]["body"] for line in SUCCEEDED.values()]
    earlier = sum(body.get("system_fingerprint", "has none") not in banner for body in bodies)
    assert f"{earlier} of them keep an earlier fingerprint" in run.stderr
    assert unchanged(target) == SUCCEEDED.keys()
    assert [r["custom_id"] for r in read(target)] == [line["custom_id"] for line in read(SOURCE)]


def test_an_output_of_two_releases_resumes(context, target):
    results = run_batch(context, SOURCE, target)
    assert run_batch(context, SOURCE, target) == results


@pytest.mark.parametrize("name", SUCCEEDED)
def test_each_result_resumes_alone(context, target, name):
    target.write_bytes(SAVED[name])
    run_batch(context, SOURCE, target)
    assert unchanged(target) == {name}


def test_errors_alone_resume(context, target):
    target.write_bytes(SAVED["bad"] + SAVED["too long"])
    assert len(run_batch(context, SOURCE, target)) == 18


def test_a_larger_context_runs_again_what_the_smaller_one_cut_off_or_refused(folder, target):
    with chdir(folder), batch_context("chat", **SETTINGS | {"max_model_len": None}) as larger:
        results = {r["custom_id"]: r for r in run_batch(larger, SOURCE, target)}
    assert unchanged(target) == SUCCEEDED.keys() - {"cut"}
    assert results["cut"]["response"]["body"]["usage"]["completion_tokens"] == 24
    assert results["too long"]["error"] is None


def test_a_changed_request_is_refused(context, target, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text(SOURCE.read_text().replace('"max_tokens": 20', '"max_tokens": 21'))
    assert_refused(context, source, target, "has changed there")
    source.write_text(SOURCE.read_text().replace("Grüße", "Viele Grüße"))
    target.write_bytes(SAVED["chat"])  # Its id also covers the encoders, which it does not name.
    assert_refused(context, source, target, "has changed there")


def test_results_of_another_day_resume_under_a_template_that_shows_the_date(folder, target):
    target.write_bytes(dated := (FILES / "dated.jsonl").read_bytes())
    with batch_context(folder / "chat", dtype="bf16", chat_template=DATED_TEMPLATE) as context:
        run_batch(context, SOURCE, target)
    assert target.read_bytes().startswith(dated)


def test_a_renamed_model_resumes_only_on_enough_tokens(folder, target):
    with chdir(folder), batch_context("chat", served_model_name=("new",), **SETTINGS) as renamed:
        run_batch(renamed, SOURCE, target)
        assert unchanged(target) == SUCCEEDED.keys()
        target.write_bytes(SAVED["chat"])
        assert_refused(renamed, SOURCE, target, "another model's result")


def tune(tensors):
    for name in ("model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.down_proj.weight"):
        tensors[name] += noise(1, tensors[name].shape).astype("float16") / 256


@pytest.mark.parametrize(("name", "write"), [("chat", write_chat), ("embedder", write_embedder)])
def test_other_weights_under_the_same_name_are_refused(target, tmp_path, name, write):
    write_models(tmp_path)
    write(tmp_path / name, edit=tune)
    with chdir(tmp_path), batch_context("chat", **SETTINGS) as other:
        assert_refused(other, SOURCE, target, "another model's result")
