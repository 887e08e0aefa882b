import ctypes
import random
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from cpuinfer.kernels.runtime.plan import Operation, Plan
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.runtime.threads import atomic_add, atomic_load, yield_core
from cpuinfer.kernels.simd.native import Bytes, Longs, as_longs
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.spec import ModelSpec
from tests.support.runners import all_logits, make_runner, same_bits

WALKS = 40


class Tally(Operation):
    """Counts each task's runs, and as faults a start out of turn and a scratch that is shared."""

    count: int
    runs: Longs  # [count]
    done: Longs  # Tasks of all operations.
    earlier: int  # Those of the operations before this one.
    faults: Longs

    def tasks(self, threads: int) -> int:
        return self.count

    def run(self, task: int, scratch: Bytes) -> None:
        mark = as_longs(scratch)[0] = self.earlier + task
        if task % 7 == 0:  # Others must wait for a thread that loses its core with a task in hand.
            yield_core()
        position = atomic_load(self.done) - self.earlier
        if not 0 <= position < self.count or as_longs(scratch)[0] != mark:
            atomic_add(self.faults, 1)
        atomic_add(self.runs + task, 1)
        atomic_add(self.done, 1)


@contextmanager
def pauses():
    """Pool threads fall asleep at any instruction: the handler of a signal is `usleep` itself.

    A real-time signal would queue up faster than it is handled.
    """
    libc, over, rng = ctypes.CDLL(None), threading.Event(), random.Random(0)
    caller, sent = threading.current_thread(), []

    def interrupt():
        while not over.wait(0.0002):
            threads = [thread for thread in threading.enumerate() if thread.name == "kernels"]
            for thread in rng.choices([caller, *threads], k=8):
                signal.pthread_kill(thread.ident, signal.SIGPWR)
                sent.append(thread)

    libc.signal(signal.SIGPWR, libc.usleep)
    sender = threading.Thread(target=interrupt)
    sender.start()
    try:
        yield
    finally:
        over.set()
        sender.join()
    assert sent


@pytest.mark.parametrize("threads", [1, 3, 64])
def test_every_task_runs_once_and_in_its_turn(threads):
    rng, (done, faults) = random.Random(threads), np.zeros((2, 1), np.int64)
    counts = [rng.choice([0, 1, 2, 3, threads, threads + 1, 300]) for _ in range(20)]
    runs = [np.zeros(count + 1, np.int64) for count in counts]
    plan = Plan(
        [
            Tally(count=count, runs=runs[i], done=done, earlier=sum(counts[:i]), faults=faults)
            for i, count in enumerate(counts)
        ]
    )
    pool = Pool([0] * threads, pinned=False)
    with pauses():
        for walk in range(WALKS):
            done[0] = 0
            pool.run(plan)
            assert done[0] == sum(counts)
            if walk % 4 == 0:  # Around the time after which idle threads go to sleep.
                time.sleep(rng.uniform(0.001, 0.004))
    pool.close()
    assert not faults[0]
    assert all(own.tolist() == [WALKS] * (len(own) - 1) + [0] for own in runs)


def test_64_threads_that_pause_at_random_give_the_bits_of_two():
    """The chunks are cut whole, shortened and split by segment."""
    layer = (Attention(4, 2, 16, scale=0.25, rope=None), Mlp(256))
    runner = make_runner(ModelSpec(300, 64, (layer,) * 2, norm_eps=1e-5), dtype="w8a8")
    tokens = np.random.default_rng(0).integers(0, 300, 1000).tolist()
    expected = all_logits(runner, tokens)
    runner.threads = 64
    with pauses():
        for chunk in (600, 333, 19):
            assert same_bits(all_logits(runner, tokens, chunk), expected)
    runner.close()
