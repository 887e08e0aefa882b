"""Random traffic against the engine and the pool: no page lost or shared wrongly, and all ends."""

from collections import Counter
from dataclasses import replace
from itertools import takewhile

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from cpuinfer.config import EngineConfig
from cpuinfer.engine.cache.pages import PagePool
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.prediction import Prediction
from cpuinfer.engine.throttle import Throttle
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.run.batch import StateGroup
from cpuinfer.sampling_params import SamplingParams
from tests.support.ledger import EOS, POISON, Ledger, Parity, expected, expected_scores

QUICK = settings(
    max_examples=120,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
# They share whole pages, and part from each other inside one.
TEXTS = [[1, 2, 3] * 30, [1, 2, 3] * 7 + [4, 5] * 40, [6] * 90, [1, 2, 3] * 6 + [POISON] * 70]


KINDS = ["full", "full window", "full slots", "window", "window wide slots full"]


def groups_of(kinds, pages, rows, room):
    """At no `room`, each is as small as a runner may make it."""
    windows = {"window": 17, "wide": 40}
    groups = {k: StateGroup((w + rows) // PAGE_TOKENS + 2 + room, w) for k, w in windows.items()}
    groups |= {"full": StateGroup(pages), "slots": StateGroup(1 + room, recurrent=True)}
    return tuple(groups[kind] for kind in kinds.split())


class Steady(Throttle):
    """Throttles hard, by a clock that can be repeated."""

    def observe(self, spans, seconds):
        super().observe(spans, 1 + sum(tokens for _, tokens in spans))


def assert_accounted_for(pool, tables):
    assert pool.holders == Counter(page for table in tables for page in table)
    assert sorted([*pool.holders, *pool.cache.idle, *pool.free]) == list(range(pool.touched))
    assert pool.touched <= pool.size
    assert all(page in pool.cache for page in pool.cache.idle)
    assert not any(page in pool.cache for page in pool.free)


class Traffic(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(2, 12),
        budget=st.sampled_from([256, 40, 17, 5, 1]),
        outputs=st.sampled_from([64, 7, 1]),
        sequences=st.sampled_from([8, 3, 1]),
        caching=st.booleans(),
        drafter=st.sampled_from(["ngram", "model", "off"]),
        kinds=st.sampled_from(KINDS),
        room=st.sampled_from([9, 0, 1, 3]),
        throttled=st.booleans(),
    )
    def start(self, pages, budget, outputs, sequences, caching, drafter, kinds, room, throttled):
        groups = groups_of(kinds, pages, budget, room)
        self.ledger = Ledger(pages, max_outputs=outputs, groups=groups)
        self.config = EngineConfig(
            max_num_batched_tokens=budget,
            max_num_seqs=sequences,
            enable_prefix_caching=caching,
            speculate="ngram" if drafter == "ngram" else "off",
        )
        draft = (
            Ledger(pages, max_rows=20, max_outputs=2, blunders=4, groups=groups)
            if drafter == "model"
            else None
        )
        self.engine = Engine(self.ledger, self.config, [EOS], draft=draft)
        self.engine.ignore_timing()
        self.engine.scheduler.throttle = Steady(self.ledger.cost) if throttled else None
        self.open = {}  # The tokens so far of each (request, choice) that has not ended.
        self.histories = []  # Of those that have.

    @rule(
        text=st.sampled_from(TEXTS),
        length=st.sampled_from([15, 1, 2, 16, 17, 31, 33, 50, 90]),
        tokens=st.sampled_from([20, 0, 1, 5, 32, None]),
        n=st.integers(1, 3),
        copies=st.sampled_from([1, 1, 3]),
        score=st.booleans(),
        ending=st.sampled_from(["length", "eos", "late"]),
        salt=st.sampled_from([None, "a"]),
        delay=st.sampled_from([None, None, 0, 1]),
    )
    def add(self, text, length, tokens, n, copies, score, ending, salt, delay):
        params = SamplingParams(
            n=n,
            seed=length,
            frequency_penalty=length % 2,
            repeat_last_n=(-1, 3, 20)[length % 3],
            max_tokens=tokens,
            prompt_logprobs=0 if score else None,
            ignore_eos=ending == "length",
            min_tokens=min(4, tokens or 0) if ending == "late" else 0,
            stop_token_ids=[5] if ending == "late" else [],
        )
        prompt = text[: min(length, self.engine.max_model_len - 1)]
        constraint = None if delay is None else Parity(delay)
        requests = [
            self.engine.request(prompt, params, cache_salt=salt, constraint=constraint)
            for _ in range(copies)
        ]
        if length % 2:  # Its choices follow this for long runs, and leave it.
            answer = expected(requests[0], 0, self.engine.max_model_len)[0]
            predicted = [token.id for token in answer if token.id < POISON]
            prediction = Prediction(predicted[:25] + predicted[27:])
            requests = [replace(request, prediction=prediction) for request in requests]
        self.engine.add(*requests)
        self.open |= {(request, choice): [] for request in requests for choice in range(n)}

    @precondition(lambda self: self.histories)
    @rule(which=st.integers(1, 3), tokens=st.sampled_from([20, 1]))
    def next_turn(self, which, tokens):
        text = [*self.histories[-which:][0], 6, 6]
        self.add(text, len(text), tokens, 1, 1, False, "length", None, None)

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 20), whole=st.booleans())
    def cancel(self, which, whole):
        request, choice = list(self.open)[which % len(self.open)]
        self.engine.cancel(request, None if whole else choice)
        for index in range(request.params.n) if whole else [choice]:
            self.open.pop((request, index), None)

    @precondition(lambda self: self.open)
    @rule()
    def interrupt(self):
        self.ledger.fault = KeyboardInterrupt()
        try:
            self.step()
        except KeyboardInterrupt:
            assert not self.engine.scheduler.running
        self.ledger.fault = None

    @rule(count=st.sampled_from([1, 2, 7, 20]))
    def steps(self, count):
        for _ in range(count):
            self.step()

    def step(self):
        before = len(self.ledger.batches)
        for update in self.engine.step():
            self.check(update)
        for batch in self.ledger.batches[before:]:
            assert len(batch) <= self.config.max_num_seqs
            assert sum(tokens for _, tokens, _ in batch) <= self.config.max_num_batched_tokens
        self.pages_are_accounted_for()

    def check(self, update):
        request, key = update.request, (update.request, update.choice)
        tokens = self.open[key]
        if update.finish_reason == "error":
            assert POISON in request.prompt
        else:
            scored = not tokens and request.params.prompt_logprobs is not None
            assert update.prompt_logprobs == (expected_scores(request.prompt) if scored else None)
            tokens += update.tokens
        if update.finish_reason in ("stop", "length"):
            assert (tokens, update.finish_reason) == expected(*key, self.engine.max_model_len)
            self.histories.append([*request.prompt, *(token.id for token in tokens)])
        if update.finish_reason:
            del self.open[key]

    @invariant()
    def pages_are_accounted_for(self):
        scheduler = self.engine.scheduler
        for index, group in enumerate(self.ledger.groups):
            pool = scheduler.cache.pools[index]
            tables = [(c.computed, c.state.tables[index]) for c in scheduler.running]
            assert_accounted_for(pool, [table.held for _, table in tables])
            for computed, table in tables:
                if group.recurrent:
                    unwritten = table.held[:1]
                    assert len(table.held) <= 2
                else:
                    unwritten = table.entries(0, computed)[computed // PAGE_TOKENS :]
                    behind = len(table.held) - len(unwritten)
                    assert not group.window or behind <= group.window // PAGE_TOKENS + 1
                assert all(pool.holders[page] == 1 for page in unwritten)
                assert not any(page in pool.cache for page in unwritten)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        for _ in range(400 * len(self.open)):
            if self.engine.busy:
                self.step()
        stats = self.engine.stats()
        assert not self.open and not self.engine.busy
        assert (stats.running, stats.waiting, stats.pages_used) == (0, 0, 0)


class Pool(RuleBasedStateMachine):
    @initialize(size=st.integers(1, 12), idle_limit=st.integers(0, 12))
    def start(self, size, idle_limit):
        self.pool = PagePool(size, idle_limit)
        self.tables = []
        self.contents = {}
        self.peak = 0

    @rule(text=st.text("ab", min_size=1, max_size=4))
    def hold(self, text):
        keys = [text[: end + 1].encode() for end in range(len(text))]
        if self.pool.available < len(keys):
            return
        table = list(takewhile(lambda page: page is not None, map(self.pool.cache.find, keys)))
        self.pool.share(table)
        for key in keys[len(table) :]:
            table.append(self.pool.take())
            self.contents[table[-1]] = key
            if not key.endswith(b"bb"):  # These stay private, like a page that is not full.
                self.pool.publish(key, table[-1])
        self.tables.append((keys, table))
        self.peak = max(self.peak, len(self.pool.holders))

    @precondition(lambda self: self.tables)
    @rule(which=st.integers(0, 11), cold=st.booleans())
    def release(self, which, cold):
        for page in self.tables.pop(which % len(self.tables))[1]:
            self.pool.release(page, cold)

    @invariant()
    def held_pages_keep_their_contents(self):
        assert_accounted_for(self.pool, [table for _, table in self.tables])
        for keys, table in self.tables:
            assert [self.contents[page] for page in table] == keys

    @invariant()
    def the_cache_touches_a_bounded_number_of_pages(self):
        assert self.pool.touched <= self.peak + self.pool.idle_limit


TestEveryRequestEndsWithItsOwnAnswer = Traffic.TestCase
TestEveryRequestEndsWithItsOwnAnswer.settings = QUICK
TestNoPageIsLostOrSharedWrongly = Pool.TestCase
TestNoPageIsLostOrSharedWrongly.settings = QUICK
