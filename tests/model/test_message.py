from dataclasses import replace

import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.run.batch import Span
from cpuinfer.model.spec import ModelSpec
from cpuinfer.mpi.world import World
from tests.support.ledger import add
from tests.support.runners import all_logits, make_runner, same_bits

FULL = Attention(1, 1, 64, 0.125, None)
TOKENS = [index**2 % 83 for index in range(1000)]


@pytest.fixture(scope="module")
def runner():
    return make_runner(ModelSpec(83, 64, ((FULL,), (replace(FULL, window=40),)), 1e-5))


def test_the_words_sent_a_step_do_not_grow_with_depth(runner, monkeypatch):
    sent = []
    monkeypatch.setattr(World, "send", lambda _, words: sent.append(len(words)))

    def decoding(depth):
        engine = Engine(runner, EngineConfig(speculate="off"), ())
        add(engine, TOKENS[:depth], n=4, max_tokens=40, presence_penalty=1.0)
        while engine.stats().generation_tokens < 12:
            engine.step()
        sent.clear()
        for _ in range(20):
            assert len(engine.step()) == 4
        return list(sent)

    shallow = decoding(20)
    assert decoding(20 + 960) == shallow and max(shallow) < 20 * 4


def test_a_seat_keeps_the_entries_that_later_spans_leave_out(runner):
    pages = list(range(63, 0, -1))
    expected = all_logits(runner, TOKENS[:100], pages=pages)[-1:]
    runner.run([Span(TOKENS[:99], 0, [pages[:7]] * 2, 0, table_index=5)])
    runner.run([Span([1] * 40, 0, [[100, 101, 102]] * 2, 0, table_index=4)])
    runner.run([Span(TOKENS[99:100], 99, [[100] * 6 + pages[6:7]] * 2, 1, table_index=5, kept=6)])
    assert same_bits(runner.logits, expected)
