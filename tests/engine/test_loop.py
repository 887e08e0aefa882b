import queue
import signal
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.loop import EngineLoop
from cpuinfer.errors import CpuinferError, ErrorKind
from cpuinfer.sampling_params import SamplingParams
from tests.support.ledger import EOS, Ledger, Parity, expected, tokens_of

PARAMS = SamplingParams(ignore_eos=True)


class Harness:
    def __init__(self):
        self.ledger = Ledger()
        self.engine = Engine(self.ledger, EngineConfig(), [EOS])
        self.watched = threading.Event()
        self.steps = queue.SimpleQueue()
        self.world = SimpleNamespace(watch_engine=self.watched.set)
        self.loop = EngineLoop(self.engine, lambda *step: self.steps.put(step))

    @contextmanager
    def running(self):
        thread = threading.Thread(target=self.loop.run, args=[self.world])
        thread.start()
        try:
            yield
        finally:
            self.loop.stop()
            thread.join()

    def until(self, condition):
        updates = []
        while True:
            new, stats = self.steps.get(timeout=30)
            updates += new
            if condition(stats):
                return updates

    def stuck(self):
        """A request that never gets its mask."""
        return self.engine.request([1, 2], PARAMS, constraint=Parity(delay=10**9))


@pytest.fixture
def harness():
    return Harness()


def test_requests_submitted_together_share_their_first_step(harness):
    requests = [harness.engine.request([token], PARAMS) for token in (1, 2, 3)]
    with harness.running():
        harness.loop.submit(requests)
        updates = harness.until(lambda stats: stats.generation_tokens == 48)
    assert len(harness.ledger.batches[0]) == 3
    assert all(tokens_of(updates, r) == expected(r, 0, 1024)[0] for r in requests)


def test_a_cancellation_is_reported_although_no_step_follows(harness):
    request = harness.stuck()
    with harness.running():
        harness.loop.submit([request])
        harness.until(lambda stats: stats.pages_used == 1)
        harness.loop.cancel(request)
        assert harness.until(lambda stats: stats.pages_used == 0) == []


@pytest.mark.parametrize("stuck", [False, True])
def test_the_world_is_tended_while_no_step_runs(harness, stuck):
    with harness.running():
        harness.loop.submit([harness.stuck()] * stuck)
        assert harness.watched.wait(30)


def test_a_signal_handler_can_stop_it_and_open_choices_are_failed(harness):
    harness.loop.submit([harness.stuck()])
    previous = signal.signal(signal.SIGUSR1, lambda *_: harness.loop.stop())
    try:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGUSR1]).start()
        harness.loop.run(harness.world)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    (update,) = harness.until(lambda stats: not stats.running and not stats.waiting)
    assert (update.finish_reason, harness.loop.alive) == ("error", False)


def test_after_a_crash_nobody_is_left_waiting(harness):
    request = harness.engine.request([1], PARAMS)
    harness.ledger.fault = RuntimeError("a bug")
    harness.loop.submit([request])
    with pytest.raises(RuntimeError, match="a bug"):
        harness.loop.run(harness.world)
    (update,) = harness.until(lambda stats: not stats.waiting)
    assert (update.finish_reason, harness.loop.alive) == ("error", False)
    assert update.error.kind == ErrorKind.UNAVAILABLE
    with pytest.raises(CpuinferError, match="stopped"):
        harness.loop.submit([request])
