"""Results through the real kernels. cb_check's tests cover schedules."""

import math
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.errors import ErrorKind
from cpuinfer.loading.start import start
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.text.grammars.compiler import Grammar, Grammars
from tests.support.ledger import drain, tokens_of

PROMPT = list(b"It ends inside a page, and so does its answer")
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module", params=["fp16", "int8"])
def loaded(tiny_model, request):
    config = EngineConfig(
        model=str(tiny_model), kv_cache_dtype=request.param, kv_cache_tokens=512, max_model_len=256
    )
    with start(config, World.solo(), quiet=True) as loaded:
        yield loaded


def new_engine(loaded, **options):
    return Engine(loaded.runner, loaded.config, loaded.engine.eos_ids, **options)


def generate(loaded, *params, prompt=PROMPT, **options):
    engine = new_engine(loaded, **options)
    requests = [engine.request(prompt, each) for each in params]
    for request in requests:
        engine.add(request)
    updates = drain(engine)
    assert [update.error for update in updates if update.error] == []
    return [tokens_of(updates, request) for request in requests]


def test_a_pool_full_of_nan_gives_the_bits_of_a_zeroed_one(loaded):
    def logits(byte):
        rows = []
        for state in loaded.runner.states:
            state[:] = byte
        params = replace(GREEDY, prompt_logprobs=0)
        generate(loaded, params, logits_observer=lambda *seen: rows.append(seen[-1].tobytes()))
        return rows

    zeroed = logits(0)
    assert logits(0xFF) == zeroed and len(zeroed) == len(PROMPT) + 23


def test_a_seeded_request_beside_unseeded_ones_gets_its_tokens_alone(loaded):
    unseeded = replace(GREEDY, temperature=1.0)
    seeded = replace(unseeded, seed=0)
    before, together, after = generate(loaded, unseeded, seeded, unseeded)
    assert [together] == generate(loaded, seeded)
    assert before != after != together


def test_max_tokens_logprobs_and_n_do_not_steer_the_sample(loaded):
    full = replace(GREEDY, temperature=1.0, top_p=0.95, seed=5)
    answers = generate(loaded, full, replace(full, max_tokens=9, logprobs=None), replace(full, n=3))
    assert [token.id for token in answers[1]] == [token.id for token in answers[0][:9]]
    assert answers[2] == answers[0]


@pytest.mark.parametrize(
    "tight",
    [{"temperature": 1e-30}, {"temperature": 5e-324}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}],
    ids=str,
)
def test_the_tightest_sampling_is_greedy_with_the_raw_models_finite_logprobs(loaded, tight):
    greedy, sampled = generate(loaded, GREEDY, replace(GREEDY, **{"temperature": 1.0, **tight}))
    assert sampled == greedy
    assert all(math.isfinite(logprob) for token in sampled for _, logprob in token.top)


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e300}, {"repetition_penalty": 1e300}, {"repetition_penalty": 1e-300}],
    ids=str,
)
def test_extreme_but_valid_settings_give_tokens(loaded, extreme):
    (tokens,) = generate(
        loaded, replace(GREEDY, **{"temperature": 1.0, "min_tokens": 4, **extreme})
    )
    assert len(tokens) == 24 and all(math.isfinite(token.logprob) for token in tokens)


def test_min_tokens_outweighs_a_bias_towards_eos(loaded):
    (eos,) = loaded.engine.eos_ids
    (tokens,) = generate(loaded, SamplingParams(logit_bias={eos: 100}, min_tokens=3))
    assert [token.id == eos for token in tokens] == [False, False, False, True]


class Patient:
    """Waits for every mask, so that drafts do not depend on timing."""

    def __init__(self, constraint):
        self.constraint, self.advance = constraint, constraint.advance

    def fork(self):
        return Patient(self.constraint.fork())

    def allowed(self):
        while (mask := self.constraint.allowed()) is None:
            time.sleep(0.001)
        return mask


@pytest.mark.parametrize("window", [0, 1, 8, 64, 10**30])
def test_penalties_count_the_last_tokens_of_prompt_and_answer(loaded, window):
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    params = replace(GREEDY, max_tokens=60, repeat_last_n=window, **penalties)
    rows = []
    (tokens,) = generate(loaded, params, logits_observer=lambda *seen: rows.append(seen[-1].copy()))
    history = list(PROMPT)
    for token, x in zip(tokens, rows, strict=True):
        last = history[max(len(history) - window, 0) :]
        counts = np.bincount(np.array(last, int), minlength=len(x))
        penalized = np.where(x > 0, x / 1.1, x * 1.1) - 0.25 * counts - 0.5
        assert token.id == np.where(counts > 0, penalized, x).argmax()
        history.append(token.id)
    (unpenalized,) = generate(loaded, replace(GREEDY, max_tokens=60))
    assert (tokens == unpenalized) == (window == 0)


def test_suppressed_tokens_outweigh_a_bias_always_or_at_first(loaded):
    masks = {"suppress_tokens": [7], "begin_suppress_tokens": [8]}
    params = replace(GREEDY, max_tokens=3, logit_bias={7: 100, 8: 75, 9: 50}, **masks)
    for tokens in generate(loaded, params, replace(params, min_tokens=2)):
        assert [token.id for token in tokens] == [9, 8, 8]


def test_a_grammar_keeps_only_the_tokens_that_are_not_suppressed(loaded):
    def answer(grammar, **fields):
        engine = new_engine(loaded)
        constraint = Patient(grammars.compile(Grammar(f"start: /{grammar}/", "grammar")))
        params = SamplingParams(seed=1, suppress_tokens=list(b"b"), **fields)
        engine.add(request := engine.request(PROMPT, params, constraint=constraint))
        updates = drain(engine)
        return [token.id for token in tokens_of(updates, request)], updates[-1].error

    (eos,) = loaded.engine.eos_ids
    with closing(Grammars(loaded.tokenizer, loaded.engine.eos_ids)) as grammars:
        assert answer("[ab]{9}", logit_bias={ord("b"): 100}) == ([*b"a" * 9, eos], None)
        assert answer("ab*", min_tokens=5) == ([*b"a", eos], None)
        assert "No token is allowed" in str(answer("ab")[1])


@pytest.mark.parametrize("window", [-1, 5])
def test_speculation_changes_nothing_under_a_grammar_with_penalties(loaded, window):
    params = SamplingParams(seed=3, temperature=3, max_tokens=150, logprobs=2, presence_penalty=1)
    params = replace(params, repeat_last_n=window)

    def answer(drafting):
        engine = new_engine(loaded)
        engine.drafter, engine.pacer = engine.drafter if drafting else None, None
        request = engine.request(PROMPT, params, constraint=constraint)
        engine.add(request)
        return tokens_of(drain(engine), request), engine.stats()

    with closing(Grammars(loaded.tokenizer, loaded.engine.eos_ids)) as grammars:
        constraint = Patient(grammars.compile(Grammar("start: /(item [a-d];){12}/", "grammar")))
        (plain, _), (drafted, stats) = answer(False), answer(True)
    assert drafted == plain and len(plain) == 12 * 7 + 1
    assert 30 < stats.accepted_tokens < stats.drafted_tokens


def test_non_finite_logits_fail_that_request_alone(loaded):
    (alone,) = generate(loaded, GREEDY)
    engine = new_engine(loaded)
    bad, good = engine.request(list(b"x" * 20), GREEDY), engine.request(PROMPT, GREEDY)
    engine.add(bad)
    engine.add(good)
    updates = engine.step()
    for state in loaded.runner.states:
        state[engine.scheduler.running[0].state.tables[0].held[1]] = np.uint8(0xFF)
    updates += drain(engine)
    last = [update for update in updates if update.request is bad][-1]
    assert last.finish_reason == "error" and "finite" in str(last.error)
    assert last.error.kind == ErrorKind.INTERNAL
    assert tokens_of(updates, good) == alone
    assert engine.stats().pages_used == 0
