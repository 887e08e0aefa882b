"""The state machine checks that windows and slots change no answer; these, that they save work."""

import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.model.run.batch import StateGroup
from tests.support.ledger import (
    EOS,
    TEXT,
    Ledger,
    Sketch,
    add,
    cached,
    drain,
    expected,
    make,
    tokens_of,
)

FULL = StateGroup(512)
WINDOWED = (FULL, StateGroup(24, window=40))
HYBRID = (FULL, StateGroup(12, recurrent=True))
both = pytest.mark.parametrize("groups", [WINDOWED, HYBRID], ids=["windowed", "hybrid"])


def make_with(groups, kind=Ledger, **settings):
    ledger = kind(512, max_rows=64, context_length=8192, groups=groups)
    return make(ledger, **settings)


def answer(engine, prompt, tokens):
    request = add(engine, prompt, max_tokens=tokens)
    return [token.id for token in tokens_of(drain(engine), request)]


def test_a_gemma_3_shape_holds_under_a_third_of_its_pages_at_8k_tokens():
    groups = (FULL, StateGroup(512, window=1024))
    engine, ledger = make(Sketch(512, context_length=8192, groups=groups))
    full, window = engine.scheduler.cache.pools
    run, peaks = ledger.run, []
    ledger.run = lambda *batch: (
        peaks.append(len(full.holders) + 5 * len(window.holders)) or run(*batch)
    )
    add(engine, TEXT * 8, max_tokens=192)
    drain(engine)
    assert max(peaks) / (6 * 512) < 0.3 and peaks[-1] == 512 + 5 * 65


@both
@pytest.mark.parametrize("rewritten", [False, True])
def test_a_next_turn_resumes_after_the_answer_or_just_before_the_prompts_end(groups, rewritten):
    engine, _ = make_with(groups)
    prompt = TEXT[:210]
    reply = answer(engine, prompt, 150)
    cached(engine, [6] * 900)  # It passes more pages than the window's group has.
    history = [*prompt[:-4], 6, *reply] if rewritten else prompt + reply
    assert cached(engine, history + [6] * 20) == (192 if rewritten else 352)


@both
def test_a_shared_start_is_kept_once_two_prompts_have_parted_there(groups):
    engine, _ = make_with(groups)
    for salt in range(12):  # After these, every page that is taken evicts one.
        cached(engine, TEXT[:70], str(salt))
    hits = [cached(engine, TEXT[:200] + [token] * 400) for token in (2, 3, 4, 5)]
    assert hits == [0, 0, 192, 192]


def test_a_model_with_only_a_window_keeps_what_it_has_passed():
    engine, _ = make_with((StateGroup(40, window=40),))
    for salt in range(12):
        cached(engine, TEXT[:70], str(salt))
    assert [cached(engine, TEXT[:200] + [token] * 200) for token in (2, 3)] == [0, 192]


def test_a_long_prompt_leaves_snapshots_at_intervals():
    engine, _ = make_with(HYBRID, Sketch)
    cached(engine, TEXT * 3)
    assert cached(engine, TEXT * 2 + TEXT[:500] + [6]) == 2048


def test_an_answer_keeps_only_its_latest_snapshot():
    engine, _ = make_with(HYBRID)
    answer(engine, TEXT[:30], 200)
    slots = engine.scheduler.cache.pools[1]
    assert (len(slots.cache.idle), slots.touched) == (2, 4)


@both
@pytest.mark.parametrize("caching", [True, False])
def test_choices_that_start_late_still_find_their_prompt(groups, caching):
    engine, ledger = make_with(groups, enable_prefix_caching=caching, max_num_seqs=2)
    request = add(engine, TEXT[:195], n=7, max_tokens=70)
    updates = drain(engine)
    assert ledger.computed == 192 + 7 * (3 + 69)
    assert tokens_of(updates, request, 6) == expected(request, 6, 8192)[0]


def test_a_preempted_sequence_resumes_from_its_latest_snapshot():
    engine, ledger = make(Ledger(9, groups=(StateGroup(9), HYBRID[1])))
    add(engine, [1] * 10, max_tokens=60)
    add(engine, [2] * 10, max_tokens=90)
    drain(engine)
    assert engine.stats().preemptions == 1 and ledger.computed == 69 + 99


@both
def test_a_draft_model_rewinds_its_wrong_guesses(groups):
    draft = Ledger(512, blunders=5, groups=groups)
    engine = Engine(Ledger(512, groups=groups), EngineConfig(), [EOS], draft=draft)
    engine.ignore_timing()
    request = add(engine, TEXT[:20], max_tokens=100)
    assert tokens_of(drain(engine), request) == expected(request, 0, 1024)[0]
    stats = engine.stats()
    assert 60 < stats.accepted_tokens < stats.drafted_tokens
    assert [span[0] for batch in draft.batches for span in batch].count(0) == 1


@both
def test_the_state_after_a_rejected_guess_is_never_cached(groups):
    engine = Engine(Ledger(512, groups=groups), EngineConfig(), [EOS], draft=Ledger(blunders=31))
    engine.ignore_timing()
    reply = answer(engine, TEXT[:28], 7)  # The guess at the second page's last token is wrong.
    assert engine.stats().accepted_tokens < engine.stats().drafted_tokens
    assert cached(engine, TEXT[:28] + reply) == 32


def test_a_hit_waits_until_there_is_a_slot_beside_its_snapshot():
    engine, _ = make_with((FULL, StateGroup(2, recurrent=True)))
    cached(engine, TEXT[:20])
    add(engine, [6], max_tokens=5)
    add(engine, TEXT[:20], max_tokens=1)
    assert drain(engine)[-1].cached_tokens == 16 and engine.stats().largest_batch == 1
