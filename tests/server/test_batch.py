import json
import signal
import subprocess
import sys

import pytest

from cpuinfer.cli.run_batch import _complete
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.world import World
from cpuinfer.server import limits
from cpuinfer.server.apis.route import Context
from cpuinfer.server.batch import read_lines
from cpuinfer.server.batch_output import BatchOutput
from cpuinfer.server.config import ApiConfig
from cpuinfer.startup import Models, start
from tests.support.calling import CHAT, COMPLETIONS, HELLO, post
from tests.support.serving import wait_until


def line(custom_id, url=COMPLETIONS, **body):
    body = {"prompt": f"Grüße {custom_id}", "seed": 1, "max_tokens": 4} | body
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def read(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def choices(results):
    return [result["response"]["body"]["choices"] for result in results]


@pytest.fixture(scope="module")
def context(long_model):
    config = EngineConfig(model=str(long_model), max_num_seqs=4, kv_cache_tokens=32768)
    with start(config, World.solo(), quiet=True) as loaded:
        yield Context.open(ApiConfig(model="tiny", max_num_seqs=4), Models(loaded.world, loaded))


@pytest.fixture
def run(context, tmp_path):
    def run(*lines, data=None, name="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(data or "\n".join(lines).encode())
        requests, output = read_lines(tmp_path / "in.jsonl"), BatchOutput(tmp_path / name)
        try:
            _complete(context, requests, output)
        finally:
            output.close()
        return read(tmp_path / name)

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
        (line("a").encode("utf-16"), "UTF-16"),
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


def test_a_file_with_anything_else_is_never_overwritten(run, tmp_path):
    run(line("a"))
    (tmp_path / "notes").write_text("Dear diary")
    for name in ("out.jsonl", "notes", "in.jsonl"):
        (tmp_path / "in.jsonl").write_text(line("a", seed=2))
        before = (tmp_path / name).read_bytes()
        with pytest.raises(CpuinferError, match=f"line 1 of .*{name} is no result"):
            run(line("a", seed=2), name=name)
        assert (tmp_path / name).read_bytes() == before


def test_the_command_keeps_finished_results_when_it_is_killed(long_model, run, tmp_path):
    endless = line("endless", max_tokens=30000, n=8, ignore_eos=True)
    (tmp_path / "in.jsonl").write_text("\n".join([endless, line("quick")]))
    words = ["-m", "cpuinfer", "run-batch", long_model, "-i", "in.jsonl", "-o", "out.jsonl"]
    words = [tmp_path / word if str(word).endswith(".jsonl") else word for word in words]
    out = tmp_path / "out.jsonl"
    with subprocess.Popen([sys.executable, *words, "--enforce-eager"]) as process:
        try:
            wait_until(lambda: out.exists() and out.read_bytes().endswith(b"\n"), 240)
        finally:
            process.send_signal(signal.SIGKILL)
    (kept,) = read(out)
    assert run(line("short"), line("quick"))[1] == kept
