import json
import re

import pytest

from cpuinfer.cb_check.prompts import DEFAULT_INPUT
from cpuinfer.cb_check.scenarios import SCENARIOS
from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.launcher import launcher_command
from tests.support.checking import COMMAND, check, printed, process
from tests.support.tiny import write_llama


def test_under_mpirun_it_shows_three_equal_answers_and_passes_every_scenario(tiny_model):
    flags = [
        "-m",
        tiny_model,
        "-t",
        tiny_model / "tokenizer.json",
        "-d",
        "fp16",
        "--draft-model",
        tiny_model,
    ]
    done = process(
        *launcher_command(2),
        *COMMAND,
        *flags,
        "--kv_cache_dtype",
        "fp16",
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(f"Input Token Ids: {' '.join(map(str, DEFAULT_INPUT.encode()))}") == 1
    answers = dict(re.findall(r"^Generated Tokens \[(\d)\]: ([\d ]+)$", done.stdout, re.M))
    assert list(answers) == ["0", "1", "2"] and len(set(answers.values())) == 1
    assert "\\ufffd" in done.stdout  # A terminal that cannot show the answer gets escapes.
    assert re.search(r"^ranks: +2$", done.stdout, re.M)
    count = len(SCENARIOS) + 1 - 3  # The model has no head, tower or adapters.
    assert f"PASSED: {count} of {count}" in done.stdout


def test_a_usage_error_is_one_line_and_status_2(tmp_path):
    done = process(*COMMAND, "--prompts", tmp_path / "missing.txt")
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(r"cb_check: error: cannot read .*missing.txt: No such .*\n", done.stderr)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--ranks", "1,2", "--fuzz", "1"], "--ranks cannot be combined with --fuzz"),
        (["--seed", "1"], "--seed is for --fuzz"),
        (["--api-key", "k"], "--api-key is for --url"),
        (["--input", ""], "the prompt is empty"),
        (["--input", "\udcff"], "not UTF-8"),
        (["--input", "x" * 3000], "has 3000 tokens"),
        (["--dtype", "fp4"], "--dtype must be one of"),
        (["--max-model-len", "64"], "at least 128 tokens"),
    ],
)
def test_what_cannot_be_checked_is_refused_by_name(tiny_model, words, cause):
    with pytest.raises(CpuinferError, match=cause):
        printed("--model", tiny_model, *words)


def test_tight_flags_still_give_every_event_that_the_context_has_room_for(tiny_model, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("one\ntwo\n")
    status, found = check(
        *("-m", tiny_model, "--prompts", prompts, "--input", "Hi", "--max-num-seqs", 1),
        *("--max-num-batched-tokens", 3, "--max-model-len", 128, "--no-enable-prefix-caching"),
    )
    assert found["the prompts, with the given flags"]["evidence"] == "2 prompts, largest batch 1"
    assert found.pop("several attention segments")["status"] == "skipped"
    assert found.pop("draft model")["status"] == "skipped"
    assert (status, {scenario["status"] for scenario in found.values()}) == (0, {"pass"})


def test_an_input_of_several_chunks_still_overlaps_with_its_copies(tiny_model):
    status, found = check(
        "-m", tiny_model, "--input", "many words " * 160, "--fuzz", 1, "--seed", 1
    )
    assert status == 0 and "largest batch 3" in found["three copies of the input"]["evidence"]


def test_fuzzing_provokes_events_and_a_seed_repeats_its_schedule(tiny_model):
    status, found = check("-m", tiny_model, "--fuzz", 25, "--seed", 100)
    assert status == 0 and len(found) == 26
    evidence = " ".join(scenario["evidence"] for scenario in found.values())
    assert all(re.search(rf"[1-9]\d* {e}", evidence) for e in ("preempted", "cached", "cancelled"))
    again = check("-m", tiny_model, "--fuzz", 1, "--seed", 117)[1]
    assert again["fuzz, seed 117"] == found["fuzz, seed 117"]


def test_the_reference_measures_closeness_and_tells_a_coarse_dtype_from_a_fine_one(tmp_path):
    model = write_llama(tmp_path)
    fine, coarse = (
        check("-m", model, "-d", dtype, "--reference")[1]["against transformers in fp32"][
            "measures"
        ]
        for dtype in ("fp16", "int4")
    )
    assert 0 < fine["mean_kl"] < 1e-4 and fine["top1_agreement"] > 0.97
    assert coarse["mean_kl"] > 100 * fine["mean_kl"]


def test_json_is_one_object_with_the_settings_and_answers(tiny_model):
    report = json.loads(printed("-m", tiny_model, "-i", "Hi", "--fuzz", 1, "--json")[1])
    assert (report["version"], report["passed"], report["input_token_ids"]) == (1, True, [72, 105])
    assert report["settings"]["dtype"] == "fp16"
    assert [len(answer["token_ids"]) for answer in report["generated"]] == [32] * 3
