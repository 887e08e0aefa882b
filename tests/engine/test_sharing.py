"""No request holds up the others."""

import pytest

from cpuinfer.sampling_params import SamplingParams
from tests.support.ledger import EOS, TEXT, Sketch, add, ask, drain, make, tokens_of


def steps_to_answer(engine, request):
    return next(step for step in range(1, 999) if tokens_of(engine.step(), request))


@pytest.mark.parametrize("pages", [4096, 60], ids=["no seat", "no pages"])
@pytest.mark.parametrize(("prompts", "n"), [(1, 2048), (2048, 1)])
def test_a_short_request_is_answered_at_once_behind_thousands_of_choices(pages, prompts, n):
    engine, _ = make(Sketch(pages, max_outputs=128))
    engine.add(*[ask(engine, TEXT[:20], n=n, max_tokens=500) for _ in range(prompts)])
    for _ in range(40):
        engine.step()
    assert engine.stats().running > 15
    assert steps_to_answer(engine, add(engine, [6] * 50, max_tokens=1)) <= 2


def test_two_large_requests_come_to_equal_shares_and_stay_there():
    engine, _ = make(max_num_seqs=8)
    first = add(engine, [1], n=50, max_tokens=30)
    for _ in range(3):
        engine.step()
    second = add(engine, [2], n=50, max_tokens=30)
    for _ in range(100):
        updates = engine.step()
    assert [sum(u.request is r for u in updates) for r in (first, second)] == [4, 4]
    assert engine.stats().preemptions == 4


def test_with_one_seat_requests_take_turns():
    engine, _ = make(max_num_seqs=1)
    requests = [add(engine, [token], n=3, max_tokens=2) for token in (1, 2)]
    assert [u.request for u in drain(engine) if u.finish_reason] == requests * 3


def test_a_large_request_ends_although_small_ones_keep_coming():
    engine, _ = make(max_num_seqs=2)
    large, updates = add(engine, [1], n=5, max_tokens=3), []
    for _ in range(100):
        add(engine, [2], max_tokens=3)
        updates += engine.step()
    assert sum(u.request is large and bool(u.finish_reason) for u in updates) == 5


def test_large_fields_are_prepared_once_for_all_prompts_choices_and_steps():
    engine, ledger = make()
    params = SamplingParams(n=2, min_tokens=3, logit_bias={2: 1, 1: 2}, stop_token_ids=[5])
    run, draws = ledger.run, []
    ledger.run = lambda spans, picks: draws.extend(picks) or run(spans, picks)
    engine.add(*[engine.request([token], params, cache_salt="a") for token in (1, 2)])
    drain(engine)
    assert len({id(draw.biases) for draw in draws}) == 1
    assert len({id(draw.banned) for draw in draws[:8]}) == 1
    assert (draws[0].biases.values.tolist(), draws[0].banned.tolist()) == ([2, 1], [EOS, 5])
