import time

import numpy as np
import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.sampling_params import SamplingParams
from tests.support.ledger import (
    EOS,
    POISON,
    TEXT,
    Ledger,
    Parity,
    add,
    cached,
    drain,
    expected,
    expected_scores,
    make,
    tokens_of,
)


def test_a_stream_gets_a_token_every_step_while_a_long_prompt_runs():
    engine, ledger = make(max_num_batched_tokens=32)
    stream = add(engine, [6], max_tokens=100)
    engine.step()
    add(engine, TEXT[:600])
    for _ in range(20):
        assert tokens_of(engine.step(), stream)
    assert [tokens for _, tokens, _ in ledger.batches[5]] == [1, 31]


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    engine, _ = make(Ledger(pages=8))
    add(engine, [6], max_tokens=10)
    large = add(engine, TEXT[:120], max_tokens=2)
    updates = []
    for _ in range(20):
        add(engine, [6], max_tokens=10)
        updates += engine.step()
    assert len(tokens_of(updates, large)) == 2


def test_a_short_request_does_not_wait_for_long_prompts_and_cannot_starve_them():
    engine, _ = make(Ledger(pages=256), max_num_batched_tokens=32)
    long = [add(engine, [token] * 320, max_tokens=1) for token in (1, 2)]
    updates = engine.step()
    short = add(engine, [3] * 10, max_tokens=1)
    assert tokens_of(engine.step(), short)
    for salt in range(40):
        add(engine, [4] * 16, str(salt), max_tokens=1)
        updates += engine.step()
    assert all(tokens_of(updates, request) for request in long)


def test_preemption_takes_the_youngest_and_changes_no_answer():
    engine, _ = make(Ledger(pages=5), enable_prefix_caching=False)
    requests = [add(engine, [token] * 10, max_tokens=50) for token in (1, 2, 3)]
    updates = drain(engine)
    assert engine.stats().preemptions > 0
    assert [u.request for u in updates if u.finish_reason] == requests
    for request in requests:
        assert tokens_of(updates, request) == expected(request, 0, 80)[0]


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("sequences", [1, 8])
def test_choices_share_their_prompt_and_it_is_scored_once(caching, sequences):
    engine, ledger = make(enable_prefix_caching=caching, max_num_seqs=sequences)
    request = add(engine, TEXT[:65], n=4, max_tokens=1, prompt_logprobs=0)
    updates = drain(engine)
    assert ledger.computed == 65 + 3
    assert [u.prompt_logprobs for u in updates] == [expected_scores(request.prompt)] * 4
    assert engine.stats().prompt_tokens == 65


def test_prompt_tokens_are_counted_chunk_by_chunk_and_once_each():
    engine, ledger = make(max_num_batched_tokens=16)

    def counts():
        while engine.busy:
            engine.step()
            yield engine.stats().prompt_tokens

    add(engine, TEXT[:70], max_tokens=1)
    engine.step()
    engine.step()
    assert engine.stats().prompt_tokens == 32
    engine.scheduler.restart()  # As a preemption that keeps nothing.
    assert list(counts()) == [32, 32, 48, 64, 70] and ledger.computed == 32 + 70
    add(engine, TEXT[:90], max_tokens=2)  # The cache has 64 of them.
    assert list(counts()) == [70 + 80, 70 + 90, 70 + 90]


def test_when_the_choice_that_runs_the_prompt_is_cancelled_another_takes_over():
    engine, _ = make(max_num_batched_tokens=20)
    request = add(engine, TEXT[:65], n=3, prompt_logprobs=0)
    engine.step()
    engine.cancel(request, 0)
    updates = drain(engine)
    assert {u.choice for u in updates} == {1, 2}
    assert updates[0].prompt_logprobs == expected_scores(request.prompt)


def test_a_cached_prompt_is_scored_in_full_with_few_rows_at_a_time():
    engine, _ = make(Ledger(max_outputs=5))
    for _ in range(2):
        request = add(engine, TEXT[:100], max_tokens=0, prompt_logprobs=0)
        (update,) = drain(engine)
        assert update.prompt_logprobs == expected_scores(request.prompt)
        assert (update.tokens, update.finish_reason) == ((), "length")


def test_a_request_with_nothing_to_compute_ends_without_a_step():
    engine, ledger = make()
    add(engine, [1], max_tokens=0, prompt_logprobs=1)
    add(engine, [1, 2], max_tokens=0)
    assert [u.prompt_logprobs for u in drain(engine)] == [(), None]
    assert not ledger.batches


@pytest.mark.parametrize("steps", [0, 1, 6], ids=["queued", "prefill", "decode"])
def test_cancelling_stops_work_and_frees_pages_at_once(steps):
    engine, _ = make(max_num_batched_tokens=32)
    request = add(engine, TEXT[:100], n=2)
    for _ in range(steps):
        engine.step()
    engine.cancel(request)
    stats = engine.stats()
    assert (engine.busy, stats.running, stats.waiting, stats.pages_used) == (False, 0, 0, 0)


def test_a_failed_row_fails_its_request_alone():
    engine, _ = make()
    bad, good = add(engine, [1, POISON], n=2), add(engine, [1, 2])
    updates = drain(engine)
    failed = [(u.choice, u.finish_reason, str(u.error)) for u in updates if u.request is bad]
    assert failed == [(0, "error", "poisoned"), (1, "error", "poisoned")]
    assert tokens_of(updates, good) == expected(good, 0, 1024)[0]


def test_a_stop_token_is_reported_and_eos_is_not():
    engine, _ = make()
    add(engine, [4] * 3, stop_token_ids=range(1, 7), max_tokens=99)
    stopped = drain(engine)[-1]
    assert (stopped.finish_reason, stopped.stop_token) == ("stop", stopped.tokens[-1].id)
    add(engine, [EOS] * 3, ignore_eos=False, max_tokens=99)
    ended = drain(engine)[-1]
    assert (ended.finish_reason, ended.tokens[-1].id, ended.stop_token) == ("stop", EOS, None)


def test_min_tokens_holds_off_every_stop_until_it_is_reached():
    engine, _ = make()
    request = add(engine, [EOS] * 3, ignore_eos=False, min_tokens=5, stop_token_ids=range(1, 6))
    ids = [token.id for token in tokens_of(drain(engine), request)]
    assert ids[:5] == [6] * 5 and ids[-1] != 6


def test_a_complete_constraint_ends_despite_min_tokens_and_ignore_eos():
    class Complete(Parity):
        def fork(self):
            return self

        def allowed(self):
            return np.array([1 << EOS], np.uint32)

    engine, _ = make()
    add(engine, [1], constraint=Complete(), min_tokens=5)
    assert [(u.tokens[0].id, u.finish_reason) for u in drain(engine)] == [(EOS, "stop")]


def test_a_mask_that_is_not_ready_stalls_nobody_and_is_not_spun_on():
    engine, _ = make()
    add(engine, TEXT[:20], constraint=Parity(delay=10**9))
    stream = add(engine, [6], max_tokens=5)
    updates = [update for _ in range(5) for update in engine.step()]
    assert len(tokens_of(updates, stream)) == 5 and engine.busy
    polls, deadline = 0, time.monotonic() + 0.1
    while time.monotonic() < deadline:
        polls += 1 + len(engine.step())
    assert polls < 40


def test_a_constraint_that_breaks_fails_its_request_alone():
    engine, _ = make()
    bad, good = add(engine, [1], constraint=Parity(breaks_after=3)), add(engine, [2])
    updates = drain(engine)
    error = [u.error for u in updates if u.request is bad][-1]
    assert (str(error), error.kind) == ("the grammar is stuck", ErrorKind.INVALID)
    assert (len(tokens_of(updates, bad)), len(tokens_of(updates, good))) == (3, 16)


def test_an_interrupted_step_leaves_no_uncomputed_page_in_the_cache():
    engine, ledger = make()
    request = add(engine, TEXT[:40])
    ledger.fault = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    engine.cancel(request)
    assert cached(engine, TEXT[:40]) == 0


def test_generation_ends_where_the_pool_does():
    engine = Engine(Ledger(), EngineConfig(), [EOS], pages=2)
    request = add(engine, TEXT[:20], max_tokens=30)
    assert len(tokens_of(drain(engine), request)) == 12


def test_drawn_seeds_differ_and_follow_the_engine_seed():
    def seeds(**settings):
        engine, _ = make(**settings)
        return [engine.request([1], SamplingParams()).seed for _ in range(3)]

    assert seeds(seed=0) == seeds(seed=0) != seeds()
    assert len(set(seeds())) == 3 and max(seeds()) < 2**53


@pytest.mark.parametrize(
    ("prompt", "params", "param", "words"),
    [
        ([], {}, "prompt", "empty"),
        ([1, 8], {}, "prompt", "Token id 8 "),
        ([-1], {}, "prompt", "Token id -1 "),
        ([1.0], {}, "prompt", "integers"),
        ([True], {}, "prompt", "integers"),
        ([1], {"logit_bias": {8: 1}}, "logit_bias", "out of vocabulary"),
        ([1], {"stop_token_ids": [8]}, "stop_token_ids", "out of vocabulary"),
        ([1] * 33, {"max_tokens": 0}, "prompt", "is 32 tokens. The prompt is too long: it has 33"),
        ([1] * 32, {}, "prompt", "no room for an answer"),
        ([1], {"max_tokens": 33}, "max_tokens", "maximum context length is 32 tokens"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused_by_name(prompt, params, param, words):
    engine, _ = make(Ledger(context_length=32))
    with pytest.raises(RequestError, match=words) as refusal:
        engine.request(prompt, SamplingParams(**params))
    assert refusal.value.param == param


def test_a_prompt_that_fills_the_context_can_be_scored():
    engine, _ = make(Ledger(pages=2))
    add(engine, np.array(TEXT[:32]), max_tokens=0, prompt_logprobs=0)
    assert drain(engine)[0].prompt_logprobs == expected_scores(TEXT[:32])
