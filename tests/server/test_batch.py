import errno
import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from cpuinfer.errors import CpuinferError
from cpuinfer.server import limits
from cpuinfer.server.batch.job import BatchJob
from cpuinfer.server.batch.output import BatchOutput
from tests.released.batch.models import write_embedder
from tests.support.batches import batch_context, read, run_batch
from tests.support.calling import CHAT, COMPLETIONS, HELLO, post
from tests.support.serving import wait_until
from tests.support.tiny import write_llama

OPENAI_ERROR = {
    "id": "batch_req_" + "67" * 16,
    "custom_id": "a",
    "response": {"status_code": 400, "request_id": "req_1", "body": {"error": {}}},
    "error": None,
}
OPENAI_EXPIRED = OPENAI_ERROR | {"response": None, "error": {"code": "batch_expired"}}


def line(custom_id, url=COMPLETIONS, **body):
    prompt = {} if "messages" in body else {"prompt": f"Grüße {custom_id}"}
    body = prompt | {"seed": 1, "max_tokens": 4} | body
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def choices(results):
    return [result["response"]["body"]["choices"] for result in results]


@pytest.fixture(scope="module")
def context(long_model):
    settings = {"served_model_name": ("tiny",), "max_num_seqs": 4, "kv_cache_tokens": 32768}
    with batch_context(long_model, **settings) as context:
        yield context


@pytest.fixture
def run(context, tmp_path):
    def run(*lines, data=None, name="out.jsonl", context=context):
        (tmp_path / "in.jsonl").write_bytes(data or "\n".join(lines).encode())
        return run_batch(context, tmp_path / "in.jsonl", tmp_path / name)

    return run


def test_results_are_the_servers_replies_in_the_inputs_order(server, run):
    lines = [line(f"{i}", max_tokens=30 - 3 * i, ignore_eos=True) for i in range(9)]
    lines += [line("chat", CHAT, messages=HELLO, n=2, logprobs=True), line("ids", "/tokenize")]
    results = run(*lines[:-1], line("ids", "/tokenize", stream=True))
    sent = list(map(json.loads, lines))
    replies = [post(server, each["url"], **each["body"]) for each in sent]
    assert [result["custom_id"] for result in results] == [each["custom_id"] for each in sent]
    assert choices(results[:-1]) == [reply["choices"] for reply in replies[:-1]]
    assert results[-1]["response"]["body"] == replies[-1]
    assert {(r["error"], r["response"]["status_code"]) for r in results} == {(None, 200)}


def test_each_bad_line_fails_alone(run, monkeypatch):
    monkeypatch.setattr(limits, "REPLY_TOKENS", 50)
    bad = {
        "{broken": "not valid JSON",
        "[]": "JSON object",
        '{"body": {}}': "custom_id",
        line("first"): "Line 1 has the same",
        line("a", "/v1/nothing"): "`url` must be",
        line("b", temperature=-1): "temperature",
        line("c", model="other"): "has `tiny`",
        line("d", min_tokens=4, stop_token_ids=list(range(259))): "token",
        line("e", max_tokens=30000, ignore_eos=True): "passed 50 tokens",
    }
    first, *failed, last = run(line("first"), *bad, line("last"))
    for number, (result, cause) in enumerate(zip(failed, bad.values(), strict=True), 2):
        assert result["error"]["message"].startswith(f"Line {number}: ")
        assert cause in result["response"]["body"]["error"]["message"]
    assert choices([first, last]) == choices(run(line("first"), line("last"), name="clean"))


@pytest.mark.parametrize("newline", ["\r\n", "\r", " \n\n\ufeff"])
def test_a_file_reads_the_same_however_it_was_saved(run, newline):
    lines = [line("a\u2028"), line("b")]
    saved = run(data=(newline.join(lines) + newline).encode("utf-8-sig"), name="saved")
    clean = run(*lines)
    assert ([r["id"] for r in saved], choices(saved)) == ([r["id"] for r in clean], choices(clean))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n", "no requests"),
        (line("a").encode("utf-16"), "not valid UTF-8"),
        (json.dumps([json.loads(line("a"))], indent=1).encode(), "one JSON object a line"),
    ],
)
def test_a_file_of_another_kind_is_refused_whole(run, data, cause):
    with pytest.raises(CpuinferError, match=cause):
        run(data=data)


@pytest.mark.parametrize("torn", [3, 200])
def test_a_second_run_keeps_what_succeeded_and_does_the_rest(run, tmp_path, torn):
    first = run(line("a"), line("b", top_p=2), line("c"))
    a, b, c = (tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_bytes(a + b + c[:torn])
    second = run(line("new"), line("a"), line("b"), line("c"))
    assert [(r["custom_id"], r["error"]) for r in second] == [(n, None) for n in ("new", *"abc")]
    assert second[1] == first[0]  # With its random id, so it did not run again.
    assert choices(second[3:]) == choices(first[2:])


@pytest.mark.parametrize(
    "text",
    [
        "Dear diary",
        "{\n",
        json.dumps(OPENAI_ERROR) + "\n",
        json.dumps(OPENAI_EXPIRED) + "\n",
        json.dumps(OPENAI_EXPIRED, separators=(",", ":")),
    ],
)
def test_a_file_that_run_batch_did_not_write_is_refused_without_a_model(tmp_path, text):
    (tmp_path / "in").write_text(line("a"))
    (tmp_path / "out").write_text(text)
    with pytest.raises(CpuinferError, match=r"line 1 of .*out is no result"):
        BatchJob(tmp_path / "in", tmp_path / "out")
    assert (tmp_path / "out").read_text() == text


@pytest.mark.parametrize("other", [line("a", seed=2), line("b"), line("b", top_p=2)])
def test_another_batchs_output_is_refused_without_a_model(run, tmp_path, other):
    run(other)
    before = (tmp_path / "out.jsonl").read_bytes()
    with pytest.raises(CpuinferError, match="not in the input, or has changed"):
        run(line("a"), context=None)
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_the_input_is_never_the_output(run, tmp_path):
    (tmp_path / "link").symlink_to("in.jsonl")
    with pytest.raises(CpuinferError, match="is the input file"):
        run(line("a"), name="link", context=None)
    assert (tmp_path / "in.jsonl").read_text() == line("a")


def test_other_weights_or_settings_are_refused(run, long_model, tmp_path):
    first = run(line("a"))
    tuned = write_llama(tmp_path / "tuned", edit=lambda t: t["model.norm.weight"].fill(1))
    for model, settings, cause in [
        (tuned, {}, "another model's"),
        (long_model, {"dtype": "int8", "max_model_len": 64}, "other settings"),
        (long_model, {"hf_overrides": {"rope_theta": 500.0}}, "other settings"),
    ]:
        with (
            batch_context(model, served_model_name=("tiny",), **settings) as other,
            pytest.raises(CpuinferError, match=cause),
        ):
            run(line("a"), line("b"), context=other)
        assert read(tmp_path / "out.jsonl") == first


def test_another_release_resumes_under_other_defaults(run, long_model, monkeypatch, capsys):
    first = run(line("a"))
    monkeypatch.setattr("cpuinfer.server.batch.result._installed_version", lambda: "99.0")
    with batch_context(long_model, dtype="int8") as later:
        assert run(line("a"), line("b"), context=later)[:1] == first
    fingerprint = first[0]["response"]["body"]["system_fingerprint"]
    assert f"1 of them keep an earlier fingerprint ({fingerprint})" in capsys.readouterr().err


def test_a_larger_context_runs_again_what_the_smaller_one_cut_off_or_refused(run, long_model):
    long = {"max_tokens": 60, "ignore_eos": True}
    lines = [
        line("short"),
        line("fits exactly", prompt="a" * 60, ignore_eos=True),
        line("refused", prompt="a" * 70),
        line("completion", n=2, **long),
        line("generate", "/generate", **long),
        line("message", "/v1/messages", messages=HELLO, **long),
    ]
    with batch_context(long_model, max_model_len=64) as small:
        first = run(*lines, context=small)
        assert run(*lines, context=small) == first
    second = run(*lines)
    assert second[:2] == first[:2] and first[2]["error"] and not second[2]["error"]
    assert [r["cpuinfer"]["cut_off"] for r in first[3:] + second[3:]] == [True] * 3 + [False] * 3
    assert second[3]["response"]["body"]["usage"]["completion_tokens"] == 120


def test_an_answer_that_was_cut_off_stays_if_its_second_run_fails(run, long_model, monkeypatch):
    long = line("a", max_tokens=60, ignore_eos=True)
    with batch_context(long_model, max_model_len=64) as small:
        first = run(long, context=small)
    monkeypatch.setattr(limits, "REPLY_TOKENS", 58)
    assert run(long) == first


def test_a_larger_context_embeds_again_what_the_smaller_one_truncated(run, tmp_path):
    write_embedder(tmp_path / "embedder")
    texts = "a", "a" * 50
    lines = [line(t, "/v1/embeddings", input=t, truncate_prompt_tokens=-1) for t in texts]
    runs = []
    for length in (32, 64):
        with batch_context(tmp_path / "embedder", max_model_len=length) as context:
            runs.append(run(*lines, context=context))
    assert runs[0][0] == runs[1][0]
    assert [long["response"]["body"]["usage"]["prompt_tokens"] for _, long in runs] == [32, 50]


def test_the_lock_holds_under_every_name_and_after_sorting(context, run, tmp_path):
    run(line("b"))
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(line("a") + "\n" + line("b"))
    (tmp_path / "soft").symlink_to(target)
    (tmp_path / "hard").hardlink_to(target)

    def assert_locked(*names):
        for name in names:
            with pytest.raises(CpuinferError, match="another run-batch is writing"):
                BatchOutput(tmp_path / name)

    with closing(BatchJob(source, tmp_path / "soft")) as job:
        assert_locked("out.jsonl", "soft", "hard", f"../{tmp_path.name}/out.jsonl")
        job.run(context)
        assert_locked("out.jsonl", "soft")
    assert [r["custom_id"] for r in read(target)] == ["a", "b"]
    assert (tmp_path / "soft").is_symlink()


def test_without_room_for_a_copy_results_stay_and_nothing_else(run, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    first = run(line("b"), line("c", top_p=2))
    (tmp_path / "out.jsonl").chmod(0o640)
    with monkeypatch.context() as patch, pytest.raises(CpuinferError, match="has all its results"):
        patch.setattr(os, "fsync", full)
        run(line("a"), line("b"), line("c"))
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]
    b, _, a, c = read(tmp_path / "out.jsonl")
    assert b == first[0] and run(line("a"), line("b"), line("c")) == [a, b, c]
    assert (tmp_path / "out.jsonl").stat().st_mode & 0o777 == 0o640


def test_a_full_disk_leaves_whole_lines(run, tmp_path):
    first = run(line("a"))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(BatchOutput(tmp_path / "out.jsonl")) as output:
        resource.setrlimit(resource.RLIMIT_FSIZE, (output.path.stat().st_size + 9, usual[1]))
        try:
            with pytest.raises(CpuinferError, match="cannot write"):
                output.add(2, first[0])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert read(output.path) == first


def test_a_run_that_never_began_leaves_no_file(tmp_path):
    (tmp_path / "in").write_text(line("a"))
    BatchJob(tmp_path / "in", tmp_path / "out").close()
    assert os.listdir(tmp_path) == ["in"]


def test_a_pipe_gets_the_results(context, tmp_path):
    (tmp_path / "in").write_text(line("a"))
    reading, writing = os.pipe()
    with closing(BatchJob(tmp_path / "in", tmp_path / f"/dev/fd/{writing}")) as job:
        job.run(context)
    os.close(writing)
    with open(reading) as pipe:
        assert json.load(pipe)["custom_id"] == "a"


def test_the_command_refuses_a_second_run_and_resumes_after_a_kill(long_model, run, tmp_path):
    endless = line("endless", max_tokens=30000, n=8, ignore_eos=True)
    (tmp_path / "in.jsonl").write_text("\n".join([endless, line("quick")]))
    out = tmp_path / "out.jsonl"
    command = [
        sys.executable,
        "-m",
        "cpuinfer",
        "run-batch",
        "-i",
        tmp_path / "in.jsonl",
        "-o",
        out,
    ]
    with subprocess.Popen([*command, long_model, "--enforce-eager"]) as process:
        try:
            wait_until(lambda: out.exists() and out.read_bytes().endswith(b"\n"), 240)
            second = subprocess.run([*command, "./no-model"], capture_output=True, text=True)
        finally:
            process.send_signal(signal.SIGKILL)
    assert second.returncode == 1 and "another run-batch is writing" in second.stderr
    (kept,) = read(out)
    (tmp_path / ".out.jsonl.part").write_text("{")  # As a kill leaves it during the sorting.
    assert run(line("quick"), line("short"))[0] == kept
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]
