"""Random traffic against the engine and the pool: no page lost or shared wrongly, and all ends."""

from collections import Counter

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from cpuinfer.config import EngineConfig
from cpuinfer.engine.cache.pages import PagePool
from cpuinfer.engine.engine import Engine
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.sampling_params import SamplingParams
from tests.support.ledger import EOS, POISON, Ledger, Parity, expected, expected_scores

QUICK = settings(
    max_examples=80,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
# They share whole pages, and part from each other inside one.
TEXTS = [[1, 2, 3] * 30, [1, 2, 3] * 7 + [4, 5] * 40, [6] * 90, [1, 2, 3] * 6 + [POISON] * 70]


def assert_accounted_for(pool, tables):
    assert pool.holders == Counter(page for table in tables for page in table)
    assert sorted([*pool.holders, *pool.cache.idle, *pool.free]) == list(range(pool.touched))
    assert pool.touched <= pool.size
    assert all(page in pool.cache for page in pool.cache.idle)
    assert not any(page in pool.cache for page in pool.free)


class Traffic(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(2, 9),
        budget=st.sampled_from([256, 40, 17, 5, 1]),
        outputs=st.sampled_from([64, 7, 1]),
        sequences=st.sampled_from([8, 3, 1]),
        caching=st.booleans(),
        drafter=st.sampled_from(["ngram", "model", "off"]),
    )
    def start(self, pages, budget, outputs, sequences, caching, drafter):
        self.ledger = Ledger(pages, max_outputs=outputs)
        self.config = EngineConfig(
            max_num_batched_tokens=budget,
            max_num_seqs=sequences,
            enable_prefix_caching=caching,
            speculate="ngram" if drafter == "ngram" else "off",
        )
        draft = (
            Ledger(pages, max_rows=20, max_outputs=2, blunders=4) if drafter == "model" else None
        )
        self.engine = Engine(self.ledger, self.config, [EOS], draft=draft)
        self.engine.pacer = None  # Timing would make a failure hard to repeat.
        self.open = {}  # The tokens so far of each (request, choice) that has not ended.

    @rule(
        text=st.sampled_from(TEXTS),
        length=st.sampled_from([15, 1, 2, 16, 17, 31, 33, 50, 90]),
        tokens=st.sampled_from([20, 0, 1, 5, 32, None]),
        n=st.integers(1, 3),
        score=st.booleans(),
        ending=st.sampled_from(["length", "eos", "late"]),
        salt=st.sampled_from([None, "a"]),
        delay=st.sampled_from([None, None, 0, 1]),
    )
    def add(self, text, length, tokens, n, score, ending, salt, delay):
        params = SamplingParams(
            n=n,
            seed=length,
            max_tokens=tokens,
            prompt_logprobs=0 if score else None,
            ignore_eos=ending == "length",
            min_tokens=min(4, tokens or 0) if ending == "late" else 0,
            stop_token_ids=[5] if ending == "late" else [],
        )
        prompt = text[: min(length, self.engine.max_model_len - 1)]
        constraint = None if delay is None else Parity(delay)
        request = self.engine.request(prompt, params, cache_salt=salt, constraint=constraint)
        self.engine.add(request)
        self.open |= {(request, choice): [] for choice in range(n)}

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
        if update.finish_reason:
            del self.open[key]

    @invariant()
    def pages_are_accounted_for(self):
        scheduler = self.engine.scheduler
        assert_accounted_for(scheduler.pool, [choice.pages for choice in scheduler.running])
        for choice in scheduler.running:
            unwritten = choice.pages[choice.computed // PAGE_TOKENS :]
            assert all(scheduler.pool.holders[page] == 1 for page in unwritten)
            assert not any(page in scheduler.pool.cache for page in unwritten)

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
        table = self.pool.cache.match(keys)
        self.pool.share(table)
        for key in keys[len(table) :]:
            table.append(self.pool.take())
            self.contents[table[-1]] = key
            if not key.endswith(b"bb"):  # These stay private, like a page that is not full.
                self.pool.cache.insert(key, table[-1])
        self.tables.append((keys, table))
        self.peak = max(self.peak, len(self.pool.holders))

    @precondition(lambda self: self.tables)
    @rule(which=st.integers(0, 11))
    def release(self, which):
        self.pool.release(self.tables.pop(which % len(self.tables))[1])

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
