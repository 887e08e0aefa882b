import json

import pytest

from cpuinfer.engine import encoding
from tests.checkpoint.checks import refused
from tests.support.checking import check


@pytest.mark.parametrize("name", ["modernbert", "bert-reranker"])
def test_an_encoder_passes_with_its_events_and_verifies_its_record(encoders, name, tmp_path):
    model, path = ("--model", encoders(name)[0]), tmp_path / "record.json"
    status, scenarios = check(*model)
    assert status == 0 and {"packed batches", "an operation at a time"} < scenarios.keys()
    assert check(*model, "--fuzz", 2)[0] == check(*model, "--record", path)[0] == 0
    assert check(*model, "--verify", path)[1]["against the record"]["status"] == "pass"

    record = json.loads(path.read_text())
    record["sequences"][3]["digest"] = "0" * 16
    path.write_text(json.dumps(record))
    status, scenarios = check(*model, "--verify", path)
    assert status == 1 and len(scenarios["against the record"]["differences"]) == 1
    with refused("dtype is int8 here"):
        check(*model, "--verify", path, "--dtype", "int8")


def test_texts_that_share_pages_are_caught(encoders, monkeypatch):
    spans_of = encoding.spans_of
    monkeypatch.setattr(encoding, "spans_of", lambda given: [spans_of([p])[0] for p in given])
    status, scenarios = check("--model", encoders("bert")[0])
    assert status == 1 and scenarios["packed batches"]["status"] == "differs"


def test_worlds_of_one_and_two_ranks_agree(encoders):
    status, scenarios = check("--model", encoders("mpnet")[0], "--ranks", "1,2")
    assert status == 0 and scenarios["2 ranks against 1"]["status"] == "pass"
