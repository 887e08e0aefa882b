"""Models with windows or recurrent layers meet every event, and a fault in their state is seen."""

import re
import shutil

import numpy as np
import pytest

from cpuinfer.engine.cache.tables import PageTable, SlotTable
from cpuinfer.model.run.runner import Runner
from tests.checkpoint.cases import CASES
from tests.checkpoint.cases.plain import Case
from tests.checkpoint.reference import write_case
from tests.support.checking import check
from tests.support.tiny import write_llama

NEXT_TURN = "a conversation's next turn"
CACHE = "cold and warm prefix cache"
WINDOWS = {
    "window": {"model_type": "mistral"},
    "mixed": {"model_type": "ministral", "layer_types": ["sliding_attention", "full_attention"]},
}
HYBRIDS = ["qwen3.5", "granite4", "lfm3"]  # The last has windows too.
OTHER_KEYS = ["gemma4", "deepseek-v3"]  # Borrowed ones, in windows too, and latents.
KINDS = [*WINDOWS, *HYBRIDS, *OTHER_KEYS]


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_model):
    folders = {name: tmp_path_factory.mktemp("model") for name in KINDS}
    for name, config in WINDOWS.items():
        write_llama(folders[name], sliding_window=21, **config)
    for name in (*HYBRIDS, *OTHER_KEYS):
        write_case(Case(CASES[name].config | {"max_position_embeddings": 600}), folders[name])
        shutil.copy(tiny_model / "tokenizer.json", folders[name])
    return folders


def differing(found):
    return {name for name, scenario in found.items() if scenario["status"] == "differs"}


@pytest.mark.parametrize("kind", KINDS)
def test_every_scenario_passes_with_its_event(models, kind):
    status, found = check("-m", models[kind], "--draft-model", models[kind])
    failed = [scenario for scenario in found.values() if scenario["status"] != "pass"]
    assert (status, failed) == (0, [])
    assert ("a window of" in found[NEXT_TURN]["evidence"]) == (kind in [*WINDOWS, "lfm3", "gemma4"])


@pytest.mark.parametrize("kind", ["mixed", "qwen3.5", "lfm3"])
def test_random_schedules_pass(models, kind):
    status, found = check("-m", models[kind], "--fuzz", 12, "--seed", 100)
    evidence = " ".join(scenario["evidence"] for scenario in found.values())
    assert status == 0
    assert all(re.search(rf"[1-9]\d* {e}", evidence) for e in ("preempted", "cached", "guessed"))


def test_a_hit_with_a_wrong_page_at_the_windows_far_end_is_caught(models, monkeypatch):
    cached = PageTable._cached

    def wrong(table, point):
        pages = cached(table, point)
        return [pages[1], pages[1]] if len(pages) == 2 < point else pages

    monkeypatch.setattr(PageTable, "_cached", wrong)
    status, found = check("-m", models["mixed"])
    assert status == 1 and NEXT_TURN in differing(found)


def test_a_snapshot_that_is_slightly_wrong_is_caught_where_it_is_resumed(models, monkeypatch):
    start, run, resumed = SlotTable.start, Runner.run, []

    def noting(table, point):
        start(table, point)
        resumed.extend(table.held[1:])

    def damaging(runner, *batch):
        (slots,) = (group.size for group in runner.groups if group.recurrent)
        state = [array for array in runner.states if len(array) == slots][-1].view(np.float32)
        while resumed:
            state[resumed.pop()] *= 1.01  # A smaller error can vanish as activations are rounded.
        return run(runner, *batch)

    monkeypatch.setattr(SlotTable, "start", noting)
    monkeypatch.setattr(Runner, "run", damaging)
    status, found = check("-m", models["qwen3.5"])
    assert status == 1 and differing(found) >= {CACHE, NEXT_TURN, "forced preemption"}
    assert found[CACHE]["differences"][0]["position"] == 101
    assert found["chunk sizes"]["status"] == found["drafts, right and wrong"]["status"] == "pass"


def test_a_state_that_keeps_a_rejected_guess_is_caught(models, monkeypatch):
    entries = SlotTable.entries

    def never_rewound(table, start, end):
        source, *targets = entries(table, start, end)
        return [source, *(targets[::-1] if -1 not in targets else targets)]

    monkeypatch.setattr(SlotTable, "entries", never_rewound)
    status, found = check("-m", models["qwen3.5"], "--speculate", "off")
    assert status == 1 and "drafts, right and wrong" in differing(found)
    assert found["batch sizes"]["status"] == "pass"
