import pytest

from cpuinfer.bench.schedule import Charges, replay

FREE = Charges(0, 0, 0, 0)


@pytest.mark.parametrize(
    ("tasks", "threads", "expected"),
    [
        ([10] * 8, 4, 20),
        ([10] * 9, 4, 30),
        ([10] * 3, 64, 10),
        ([30, 10, 10, 10], 2, 30),  # The second thread steals the first's other task.
        ([10, 10, 10, 30], 2, 40),  # The long task comes last.
    ],
)
def test_threads_take_their_own_range_and_then_steal(tasks, threads, expected):
    assert replay(tasks, threads, FREE) == expected


def test_claims_steals_and_the_barrier_are_charged_but_not_to_a_lone_task():
    charges = Charges(claim=1, steal=5, look=0, barrier=100)
    assert replay([30, 10, 10, 10], 2, charges) == 11 + 11 + 15 + 100
    assert replay([30], 64, charges) == 30
