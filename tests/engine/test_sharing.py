"""No request holds up the others."""

import math
from itertools import pairwise
from types import SimpleNamespace

import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.engine import engine as engine_module
from cpuinfer.engine.engine import Engine
from cpuinfer.sampling_params import SamplingParams
from tests.support.ledger import EOS, TEXT, Ledger, Sketch, add, ask, drain, make, tokens_of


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
    ledger.run = lambda spans, picks, inputs: draws.extend(picks) or run(spans, picks)
    engine.add(*[engine.request([token], params, cache_salt="a") for token in (1, 2)])
    drain(engine)
    assert len({id(draw.biases) for draw in draws}) == 1
    assert len({id(draw.banned) for draw in draws[:8]}) == 1
    assert (draws[0].biases.values.tolist(), draws[0].banned.tolist()) == ([2, 1], [EOS, 5])


def test_the_token_budget_follows_the_number_of_sequences():
    engine, _ = make(Ledger(2048, max_rows=1024, max_outputs=512), max_num_seqs=512)
    engine.add(*[ask(engine, [1]) for _ in range(500)])
    engine.step()
    add(engine, TEXT[:900])
    engine.step()
    assert (engine.stats().largest_batch, engine.stats().last_step_tokens) == (501, 1024)


class Machine(Sketch):
    """Its steps take `seconds(cost)` on a clock of its own."""

    def __init__(self, seconds, monkeypatch):
        super().__init__(4096, max_outputs=128, context_length=16384)
        self.seconds, self.times = seconds, [0.0]
        clock = SimpleNamespace(perf_counter=lambda: self.times[-1], monotonic=lambda: 1.0)
        monkeypatch.setattr(engine_module, "time", clock)

    def run(self, spans, picks, inputs=None):
        cost = sum(self.cost(span.position, len(span.tokens)) for span in spans)
        self.times.append(self.times[-1] + self.seconds(cost))
        return super().run(spans, picks)


@pytest.mark.parametrize("streams", [1, 8])
@pytest.mark.parametrize("warm", [0, 5])
@pytest.mark.parametrize(
    "seconds",
    [lambda cost: 4 + cost, lambda cost: max(30, cost), lambda cost: math.hypot(2, cost)],
    ids=["additive", "many cores", "few cores"],
)
def test_a_long_prompt_stretches_the_gaps_of_streams_about_fivefold(
    monkeypatch, seconds, warm, streams
):
    machine = Machine(seconds, monkeypatch)
    engine = Engine(machine, EngineConfig(speculate="off"), [EOS])
    for _ in range(streams):
        add(engine, TEXT[:20], max_tokens=None)
    for _ in range(1 + warm):
        engine.step()
    first, long = len(machine.batches), add(engine, [6] * 8000)
    while not tokens_of(engine.step(), long):
        pass
    stretches = [
        (end - start) / seconds(sum(machine.cost(span[0], 1) for span in batch[:streams]))
        for (start, end), batch in zip(
            pairwise(machine.times[first:]), machine.batches[first:], strict=True
        )
    ]
    assert max(stretches) < 6.5 and sum(stretches) / len(stretches) > 3.5


def test_a_prompt_alone_runs_in_full_chunks(monkeypatch):
    machine = Machine(lambda cost: 4 + cost, monkeypatch)
    engine = Engine(machine, EngineConfig(speculate="off"), [EOS])
    for prompt in ([1], [6] * 8000):
        add(engine, prompt)
        drain(engine)
    assert [tokens for ((_, tokens, _),) in machine.batches[16:48]] == [256] * 31 + [64]


def test_the_prompts_of_one_request_are_not_throttled_for_each_other(monkeypatch):
    machine = Machine(lambda cost: 4 + cost, monkeypatch)
    engine = Engine(machine, EngineConfig(speculate="off"), [EOS])
    engine.add(ask(engine, [1]), ask(engine, [6] * 2000))
    drain(engine)
    assert [batch[1][1] for batch in machine.batches[:7]] == [255] * 7


def test_a_short_prompt_overtakes_a_throttled_one(monkeypatch):
    engine = Engine(Machine(lambda cost: 4 + cost, monkeypatch), EngineConfig(), [EOS])
    add(engine, [1], max_tokens=None)
    engine.step()
    add(engine, [6] * 8000)
    for _ in range(20):
        engine.step()
    assert steps_to_answer(engine, add(engine, [2] * 20)) <= 3
