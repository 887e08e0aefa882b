"""A head that is right is used with no flag, and no head changes a bit."""

import json
import shutil
import sys
from dataclasses import replace

import pytest
import torch

from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.loading import build
from cpuinfer.loading.start import start
from cpuinfer.mpi.launcher import launcher_command
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams
from tests.checkpoint.cases import TOKENS
from tests.checkpoint.checks import edited_tensors
from tests.heads.checkpoints import write_assistant, write_prediction_layer, write_right_head
from tests.support.checking import check, process

PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=60, ignore_eos=True, logprobs=0)
PROMPT = TOKENS * 3


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return write_right_head(tmp_path_factory.mktemp("right"))


def started(folder, **settings):
    return start(EngineConfig(str(folder), **settings), World.solo(), quiet=True)


def answers(engine, *prompts):
    engine.ignore_timing()
    tokens = {engine.request(prompt, PARAMS): [] for prompt in prompts}
    engine.add(*tokens)
    while engine.busy:
        for update in engine.step():
            tokens[update.request] += update.tokens
    return list(tokens.values())


def accepted_share(engine, *prompts):
    before = engine.stats()
    tokens = answers(engine, *prompts)
    after = engine.stats()
    drafted = after.drafted_tokens - before.drafted_tokens
    return tokens, (after.accepted_tokens - before.accepted_tokens) / drafted


def test_a_right_head_is_accepted_after_a_hit_and_a_preemption_too(right, monkeypatch):
    monkeypatch.setattr("cpuinfer.engine.speculation.drafts.MAX_DRAFT", 3)
    prompts = [PROMPT, PROMPT[::-1]]
    with started(right) as model:
        plain = Engine(model.runner, replace(model.config, speculate="off"), ())
        expected = answers(plain, *prompts)
        engine = Engine(model.runner, model.config, (), pages=31)
        for cached in (0, 208):
            tokens, share = accepted_share(engine, PROMPT)
            assert tokens == expected[:1] and share > 0.85
            assert engine.stats().prefix_cache_hits == cached
        tokens, share = accepted_share(engine, *prompts)
        assert tokens == expected and share > 0.85 and engine.stats().preemptions

        # Without the keys of the prompt, it is mostly wrong.
        forgetful = Engine(model.runner, model.config, ())
        run_part = model.runner.run_part
        stored_by = model.runner.head.stored_by
        model.runner.run_part = lambda *call: call[3] == stored_by or run_part(*call)
        assert accepted_share(forgetful, PROMPT[5::2] * 2)[1] < 0.7


def test_a_head_is_no_part_of_the_fingerprint_and_flags_turn_it_off(right):
    with started(right) as model:
        fingerprint = model.fingerprint
    for speculate in ("ngram", "off"):
        with started(right, speculate=speculate) as model:
            assert (model.fingerprint, model.runner.head) == (fingerprint, None)


@pytest.mark.parametrize(
    ("tensor", "value", "note"),
    [
        ("mtp.fc.weight", torch.zeros(3, 3), "is not used: tensor mtp.fc.weight has shape"),
        ("mtp.norm.weight", torch.full((64,), torch.nan), "is not used: tensor mtp.norm.weight"),
        ("mtp.fc.weight", torch.full((64, 128), torch.nan), "will guess poorly: mtp.fc.weight"),
    ],
)
def test_a_damaged_head_costs_only_a_note(right, tmp_path, capfd, tensor, value, note):
    with started(right, speculate="off") as model:
        expected = answers(model.engine, PROMPT)
    with edited_tensors(shutil.copytree(right, tmp_path / "copy")) as tensors:
        tensors[tensor] = value
    with started(tmp_path / "copy") as model:
        assert answers(model.engine, PROMPT) == expected
    assert note in capfd.readouterr().err


def test_a_head_gives_way_when_memory_is_short(right, monkeypatch, capfd):
    footprint_of = build.footprint_of

    def with_a_large_head(network, head):
        return footprint_of(network, head)._replace(**{"weights": 1 << 50} if head else {})

    monkeypatch.setattr(build, "footprint_of", with_a_large_head)
    with started(right) as model:
        assert model.runner.head is None
    assert "too much memory" in capfd.readouterr().err


def test_cb_check_passes_with_heads_on_1_to_3_ranks(right, tmp_path):
    status, found = check("-m", right)
    assert status == 0 and found["draft head"]["status"] == "pass"

    write_assistant(tmp_path / "gemma", tmp_path / "assistant")
    write_prediction_layer("qwen4-moe", tmp_path / "qwen4")
    jobs = [["-m", right], ["-m", tmp_path / "qwen4"]]
    jobs += [["-m", tmp_path / "gemma", "--draft-model", tmp_path / "assistant"]]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs, default=str))
    evidence = []
    for ranks in (1, 2, 3):
        program = [
            sys.executable,
            "-m",
            "tests.support.checking",
            "head_drafts",
            tmp_path / "jobs.json",
        ]
        lines = process(*launcher_command(ranks), *program).stdout.splitlines()
        results = [json.loads(line)["scenarios"][-1] for line in lines]
        assert [result["status"] for result in results] == ["pass"] * 3
        evidence.append([result["evidence"] for result in results])
    assert evidence[0] == evidence[1] == evidence[2]
    assert not any(" 0 rejected" in line for line in evidence[0])
