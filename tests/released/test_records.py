"""Records that earlier releases made, from 0.1.0 on. They are never renewed."""

from pathlib import Path

import pytest

from cpuinfer.cb_check.record import read_record
from cpuinfer.errors import CpuinferError
from tests.released.tiny_models import tiny_checkpoint
from tests.support.checking import check

RECORDS = {path.stem: path for path in sorted(Path(__file__).with_name("records").glob("*.json"))}
# For the records that name no commit.
COMMITS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
}


@pytest.mark.parametrize("name", RECORDS)
def test_a_released_record_verifies(name, tmp_path):
    record, flags = read_record(RECORDS[name]), []
    if record.model is None:
        flags = ["--model", tiny_checkpoint(name.removeprefix("tiny-"), tmp_path)]
    elif record.commit is None:
        flags = ["--revision", COMMITS[record.model]]
    status, found = check("--verify", RECORDS[name], *flags)
    assert found["against the record"]["differences"] == []
    assert (status, found["against the record"]["status"]) == (0, "pass")


def test_a_released_record_blames_the_weights_only_if_they_differ(tmp_path):
    verify = ("--verify", RECORDS["tiny-granite4"], "--model")
    with pytest.raises(CpuinferError, match=r": weights is \w+ here and \w+ there\.$"):
        check(*verify, tiny_checkpoint("qwen3.5", tmp_path))
    with pytest.raises(CpuinferError, match=r": dtype is int8 here and bf16 there\.$"):
        check(*verify, tiny_checkpoint("granite4", tmp_path), "--dtype", "int8")
