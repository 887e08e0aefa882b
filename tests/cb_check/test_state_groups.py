"""Models with windows or recurrent layers meet every event, and a fault in their state is seen."""

import re

import pytest

from cpuinfer.engine.cache.tables import PageTable
from tests.support.checking import check
from tests.support.tiny import write_llama

NEXT_TURN = "a conversation's next turn"
WINDOWS = {
    "window": {"model_type": "mistral"},
    "mixed": {"model_type": "ministral", "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: write_llama(tmp_path_factory.mktemp(name), sliding_window=21, **config)
        for name, config in WINDOWS.items()
    }


@pytest.mark.parametrize("kind", WINDOWS)
def test_every_scenario_passes_with_its_event(models, kind):
    status, found = check("-m", models[kind], "--draft-model", models[kind])
    assert (status, {scenario["status"] for scenario in found.values()}) == (0, {"pass"})
    assert found[NEXT_TURN]["evidence"].endswith("a window of 21")


def test_random_schedules_pass(models):
    status, found = check("-m", models["mixed"], "--fuzz", 12, "--seed", 100)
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
    assert (status, found[NEXT_TURN]["status"]) == (1, "differs")
