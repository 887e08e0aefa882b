from statistics import mean

import pytest

from tools.compare.cells import arrivals
from tools.compare.latency import serving_figures
from tools.compare.workers.replay import replay


class Clock:
    now = 100.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_arrivals_follow_their_seed_rate_and_ranges():
    drawn = arrivals(2000, 4, (16, 256), (2, 8), seed=1)
    assert drawn == arrivals(2000, 4, (16, 256), (2, 8), seed=1)
    assert drawn != arrivals(2000, 4, (16, 256), (2, 8), seed=2)
    assert drawn[-1][0] == pytest.approx(500, rel=0.1)
    assert mean(prompt < 64 for _, prompt, _ in drawn) == pytest.approx(0.5, abs=0.05)
    assert {output for _, _, output in drawn} == set(range(2, 9))


def test_a_request_that_arrives_during_a_step_is_charged_for_the_wait():
    clock, owed = Clock(), {}

    def step():
        clock.sleep(1)
        running = [index for index in owed if owed[index]]
        owed.update({index: owed[index] - 1 for index in running})
        return running

    trace = [(0, 5, 3), (0.25, 5, 1), (9, 5, 1)]
    times = replay(trace, lambda index, _, output: owed.update({index: output}), step, clock)
    assert times == [[1, 2, 3], [2], [10]]
    assert serving_figures([0, 0.25, 9], times) == pytest.approx(
        {
            "Output tokens/s": 0.5,
            "First token median, ms": 1000,
            "First token p99, ms": 1735,
            "Inter-token median, ms": 1000,
            "Inter-token p99, ms": 1000,
        }
    )
