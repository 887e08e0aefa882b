"""cb_check can fail: each fault is caught, and located."""

import random
import re
import shlex
from functools import partial

import numpy as np
import pytest

from cpuinfer.cb_check import local
from cpuinfer.cb_check.structured import exhausted_grammar, structured_output
from cpuinfer.engine.cache.prefix import PrefixCache
from cpuinfer.engine.cache.tables import PageTable
from cpuinfer.engine.engine import Engine
from cpuinfer.model.run.batch import Draw, Failure
from cpuinfer.model.run.runner import Runner
from cpuinfer.text.grammars.matcher import CompiledGrammar
from tests.support.checking import check, printed

NEXT_TURN = "a conversation's next turn"


@pytest.fixture
def plant(monkeypatch):
    """Route every step through `fault(runner, run, spans, picks)`."""
    run = Runner.run

    def planted(fault):
        def faulty(runner, spans, picks, inputs):
            return fault(runner, partial(run, inputs=inputs), spans, picks)

        monkeypatch.setattr(Runner, "run", faulty)

    return planted


def flip_a_bit(batch):
    def fault(runner, run, spans, picks):
        results = run(runner, spans, picks)
        if len(spans) == len(picks) == batch:
            runner.logits.view(np.uint32)[1, 200] ^= 1
        return results

    return fault


def failures(found):
    return {name: s["differences"] for name, s in found.items() if s["status"] == "differs"}


def test_one_bit_of_one_logit_at_one_batch_size(tiny_model, plant):
    plant(flip_a_bit(6))
    status, found = check("-m", tiny_model)
    (difference,) = failures(found)["batch sizes"]
    assert status == 1 and difference["sequence"].startswith("1 ")
    assert difference["expected_token"] == difference["actual_token"]
    assert difference["detail"].startswith("1 of 259 logits differ")
    assert 0 < difference["size"] < 2e-6
    assert found["chunk sizes"]["status"] == "pass"


def test_a_stale_page_from_the_prefix_cache(tiny_model, plant, monkeypatch):
    cached = PageTable._cached

    def stale(table, point):
        pages = cached(table, point)
        return [*pages[:-1], pages[0]] if len(pages) > 4 else pages

    monkeypatch.setattr(PageTable, "_cached", stale)
    status, found = check("-m", tiny_model)
    (difference,) = failures(found)["cold and warm prefix cache"]
    assert (difference["sequence"], difference["position"]) == ("1 (medium)", 101)
    assert (status, difference["what"]) == (1, "logits") and difference["size"] > 1e-3
    assert found["staggered joins and leaves"]["status"] == "pass"


def test_a_lexer_that_choices_share(tiny_model, monkeypatch):
    make = CompiledGrammar.__init__
    monkeypatch.setattr(
        CompiledGrammar, "__init__", lambda self, build, *rest: make(self, build().deep_copy, *rest)
    )
    monkeypatch.setattr(local, "SCENARIOS", (structured_output, exhausted_grammar))
    status, found = check("-m", tiny_model)
    assert (status, list(failures(found))) == (1, ["a grammar past its limit"])
    assert found["structured output"]["status"] == "pass"


def test_a_random_stream_that_requests_share(tiny_model, plant, monkeypatch):
    stream, make = random.Random(), Engine.__init__

    def restart_the_stream(*arguments, **options):
        stream.seed(0)
        make(*arguments, **options)

    def fault(runner, run, spans, picks):
        picks = [p._replace(seed=stream.getrandbits(32)) if type(p) is Draw else p for p in picks]
        return run(runner, spans, picks)

    monkeypatch.setattr(Engine, "__init__", restart_the_stream)
    plant(fault)
    status, found = check("-m", tiny_model)
    difference = failures(found)["seeded beside unseeded"][0]
    assert (status, difference["sequence"], difference["what"]) == (1, "2 (sampled 1)", "token")
    assert difference["expected_token"] != difference["actual_token"]
    assert "the sampler differs" in difference["detail"]
    assert found["batch sizes"]["status"] == "pass"


def test_a_row_that_is_wrong_only_behind_a_guess(tiny_model, plant):
    def fault(runner, run, spans, picks):
        results = run(runner, spans, picks)
        if spans[0].outputs > 1 and type(picks[0]) is Draw:
            runner.logits.view(np.uint32)[1, 0] ^= 1
        return results

    plant(fault)
    failed = failures(check("-m", tiny_model, "--speculate", "off")[1])
    constrained = {"structured output", "a grammar past its limit"}  # These run with drafts too.
    assert set(failed) == {"drafts, right and wrong", "n-gram drafts", NEXT_TURN, *constrained}


def test_a_request_that_fails_only_in_company(tiny_model, plant):
    def fault(runner, run, spans, picks):
        results = run(runner, spans, picks)
        return [Failure("planted"), *results[1:]] if len(spans) == 3 else results

    plant(fault)
    status, found = check("-m", tiny_model, "--fuzz", 1, "--seed", 0)
    (difference,) = failures(found)["three copies of the input"]
    assert (status, difference["detail"]) == (1, "it failed: planted")


def test_a_scenario_whose_event_never_happens_does_not_pass(tiny_model, monkeypatch):
    monkeypatch.setattr(PrefixCache, "insert", lambda cache, key, page: None)
    status, found = check("-m", tiny_model)
    assert (status, failures(found)) == (1, {})
    assert found["cold and warm prefix cache"]["status"] == "unproven"


def test_a_fuzz_failure_prints_a_command_that_repeats_it(tiny_model, plant, tmp_path):
    plant(flip_a_bit(4))
    record = tmp_path / "record.json"
    flags = ["-m", tiny_model, "--input=-it's here", "--record", record]
    status, output = printed(*flags, "--fuzz", 10, "--seed", 0)
    failure = re.search(r"^fuzz, seed \d+:\n(?:  .*\n)*?  repeat with: (.*)$", output, re.M)
    assert status == 1 and not record.exists()
    assert re.search(r"sequence .*, position \d+: expected token \d+, got \d+; 1 of", failure[0])
    status, output = printed(*shlex.split(failure[1])[1:])
    assert status == 1 and failure[0] in output
