"""The state machine checks that drafts change no answer; these check that they are of use."""

import math
import random
from itertools import pairwise

import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.engine import engine as engine_module
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import EngineRequest
from cpuinfer.engine.sequence import Caller, SequenceGroup
from cpuinfer.engine.speculation import draft_model
from cpuinfer.engine.speculation.drafts import DraftRequest, DraftToken
from cpuinfer.engine.speculation.ngram import NgramDrafter
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.errors import CpuinferError
from cpuinfer.sampling_params import SamplingParams
from tests.support.ledger import EOS, POISON, Ledger, Parity, add, drain, expected, tokens_of


class Oracle:
    """Knows every answer, and claims to be this sure. `spoil` may change its guesses."""

    def __init__(self, chance=0.99, spoil=list):
        self.chance, self.spoil = chance, spoil

    def propose(self, requests, pacer):
        return [self.draft_tokens(*request) for request in requests]

    def draft_tokens(self, seq, length):
        answer = [token.id for token in expected(seq.group.request, seq.index, 1024)[0]]
        ahead = self.spoil(answer[len(seq.tokens) - seq.group.prompt_length :][:length])
        return [DraftToken(token, self.chance**i) for i, token in enumerate(ahead, 1)]

    def forget(self, seq):
        pass


def generate(engine, count=1, prompt=(1, 2, 3), constraint=None, **params):
    params = SamplingParams(**{"ignore_eos": True, "max_tokens": 60, "seed": 1, **params})
    requests = [engine.request(prompt, params, constraint=constraint) for _ in range(count)]
    for request in requests:
        engine.add(request)
    updates = drain(engine)
    for request in requests:
        assert tokens_of(updates, request) == expected(request, 0, 1024)[0]
    return engine.stats()


def unpaced(drafter=None, draft=None):
    engine = Engine(Ledger(), EngineConfig(), [EOS], draft=draft)
    engine.drafter = drafter or engine.drafter
    engine.ignore_timing()
    return engine


@pytest.fixture
def timed(monkeypatch):
    """Makes ledgers whose steps take `seconds(rows)` on a clock of our own."""

    class Clock:
        now = 0.0
        monotonic = perf_counter = staticmethod(lambda: Clock.now)

    class Timed(Ledger):
        def run(self, spans, picks, inputs=None):
            Clock.now += self.seconds(sum(len(span.tokens) for span in spans))
            return super().run(spans, picks)

    def make(seconds, **options):
        ledger = Timed(pages=512, **options)
        ledger.seconds = seconds
        return ledger

    for module in (engine_module, draft_model):
        monkeypatch.setattr(module, "time", Clock)
    return make


@pytest.mark.parametrize(
    "options",
    [{}, {"constraint": Parity()}, {"min_tokens": 30, "stop_token_ids": [2], "ignore_eos": False}],
    ids=["plain", "constrained", "stops"],
)
def test_right_guesses_are_all_accepted_and_save_their_steps(options):
    stats = generate(unpaced(Oracle()), **options)
    assert stats.accepted_tokens == stats.drafted_tokens >= stats.generation_tokens - stats.steps
    assert stats.steps <= 6 and stats.generation_tokens > 30


def test_a_wrong_guess_ends_its_draft_and_cannot_fail_the_request():
    stats = generate(unpaced(Oracle(spoil=lambda ids: [*ids[:2], POISON, *ids[3:]][: len(ids)])))
    assert stats.accepted_tokens in (2 * stats.drafts, 2 * stats.drafts - 1)
    assert stats.drafted_tokens > 3 * stats.drafts


def test_a_guess_is_not_run_if_a_constraint_forbids_it_or_its_mask_is_late():
    forbidden = Oracle(spoil=lambda ids: [token % 6 + 1 for token in ids])
    assert generate(unpaced(forbidden), constraint=Parity()).drafted_tokens == 0
    assert generate(unpaced(Oracle()), constraint=Parity(delay=1)).drafted_tokens == 0


@pytest.mark.parametrize("drafting", [False, True])
def test_a_constraint_fails_on_the_same_token_although_its_copy_for_guesses_does_not(drafting):
    class Worn(Parity):
        def fork(self):
            return Parity(count=self.count) if self.breaks_after else Worn(breaks_after=5)

    engine = unpaced(Oracle())
    engine.drafter = engine.drafter if drafting else None
    request = add(engine, [1, 2, 3], constraint=Worn())
    updates = drain(engine)
    assert (len(tokens_of(updates, request)), updates[-1].finish_reason) == (5, "error")
    assert bool(engine.stats().accepted_tokens) == drafting


def test_speculation_is_on_by_default_and_can_be_switched_off():
    assert generate(unpaced(), max_tokens=200).accepted_tokens > 0
    assert generate(Engine(Ledger(), EngineConfig(speculate="off"), [EOS])).drafted_tokens == 0
    with pytest.raises(CpuinferError, match="cannot be combined"):
        EngineConfig(speculate="off", draft_model="small")


@pytest.mark.parametrize(
    ("text", "draft_tokens"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5, 6]),
        ([9, 1, 2, 3, 4, 8, 1, 2, 5, 9, 1, 2], [3, 4, 8, 1]),  # The longer match,
        ([1, 2, 3, 1, 2, 4, 7, 1, 2], [4, 7, 1, 2]),  # or else the later.
        ([5, 5, 5], [5, 5, 5, 5]),
        ([0xD800, 2**21, 7, 0xD800, 2**21], [7, 0xD800, 2**21, 7]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_ngrams_continue_an_earlier_copy_of_the_ending(text, draft_tokens):
    seq = SequenceGroup(EngineRequest(tuple(text), SamplingParams(), 0), 0, Caller(), 99).seqs[0]
    seq.tokens = text
    (draft,) = NgramDrafter().propose([DraftRequest(seq, 4)], None)
    assert [guess.token for guess in draft] == draft_tokens
    assert all(a.chance > b.chance for a, b in pairwise(draft))


def test_ngrams_that_keep_missing_lose_their_chance():
    seq = SequenceGroup(EngineRequest((1,), SamplingParams(), 0), 0, Caller(), 99).seqs[0]
    drafter, chances = NgramDrafter(), []
    for other in range(10, 90, 2):
        seq.tokens.extend([other, other + 1, 1, 2])
        chances += [
            draft[0].chance for draft in drafter.propose([DraftRequest(seq, 1)], None) if draft
        ]
    assert chances[0] > 0.3 and chances[-1] < 0.05


@pytest.mark.parametrize("knee", [2.0, 7.5, 20.0])
def test_the_pacer_finds_the_knee_through_noise_stalls_and_drift(knee):
    pacer, rng = Pacer(), random.Random(0)
    for step in range(300):
        rows = rng.randint(1, 12)
        noise = rng.uniform(0.95, 1.05) * (5 if rng.random() < 0.05 else 1) * (1 + step / 100)
        pacer.observe(1, rows, math.cbrt(1 + (rows / knee) ** 3) * noise)
    assert 0.7 < pacer.knee / knee < 1.45


def test_drafts_are_longer_where_rows_are_cheap_and_vanish_under_load(timed):
    def mean_draft(knee, count):
        engine = Engine(timed(lambda rows: math.hypot(1, rows / knee)), EngineConfig(), [EOS])
        engine.drafter = Oracle(0.7)
        stats = generate(engine, count, max_tokens=100 if count == 1 else 20)
        return stats.drafted_tokens / max(stats.drafts, 1)

    assert 1 <= mean_draft(2, 1) < mean_draft(20, 1) - 1
    assert mean_draft(3, 16) == 0


def test_a_batch_is_not_slowed_for_the_guesses_of_one_sequence(timed):
    class Lucky(Oracle):
        def draft_tokens(self, seq, length):
            return super().draft_tokens(seq, length) if seq.group.number < self.count else []

    def drafted(lucky):
        engine = Engine(timed(lambda rows: math.hypot(1, rows / 4)), EngineConfig(), [EOS])
        engine.drafter = Lucky(0.9)
        engine.drafter.count = lucky
        return generate(engine, 4, max_tokens=20).drafted_tokens

    assert drafted(1) == 0 < drafted(4)


def test_a_draft_model_computes_each_right_token_once_and_frees_its_pages():
    draft = Ledger(pages=5)
    engine = unpaced(draft=draft)
    for rounds in (1, 2, 3):
        stats = generate(engine)
        assert stats.accepted_tokens == stats.drafted_tokens == 54 * rounds
    assert sum(tokens for batch in draft.batches for _, tokens, _ in batch) <= 3 * 62


def test_a_draft_model_takes_in_a_long_prompt_over_several_steps():
    draft = Ledger(max_rows=16)
    stats = generate(unpaced(draft=draft), prompt=[1, 2, 3] * 30)
    assert [batch[0][2] for batch in draft.batches[:6]] == [0] * 5 + [1]
    assert stats.accepted_tokens == stats.drafted_tokens > 40


@pytest.mark.parametrize(
    ("cost", "blunders", "pays"), [(0.05, 8, True), (0.3, 1, False), (1.5, 8, False)]
)
def test_a_draft_model_is_used_only_while_it_pays(timed, cost, blunders, pays):
    draft = timed(lambda rows: cost, blunders=blunders)
    engine = Engine(timed(lambda rows: math.hypot(1, rows / 5)), EngineConfig(), [EOS], draft=draft)
    stats = generate(engine, max_tokens=300)
    assert stats.steps < 120 if pays else len(draft.batches) < 40
