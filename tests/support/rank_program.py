"""A command without a model, whose ranks do what its one argument names."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
import zlib

import numpy as np

from cpuinfer.cli.flags import Parser
from cpuinfer.cli.running import add_rank_flags, run_command
from cpuinfer.errors import CpuinferError


def say(text):
    os.write(1, f"{text}\n".encode())


def gather(world, own, *, lose=False):
    """An all-gather of one int64 a rank, made as the kernels make it."""
    native, word = world.native, ctypes.c_int64
    start = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 9)(native.iallgatherv)
    test = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(native.test)
    sent, received = (word * 1)(own), (word * world.size)()
    counts = (ctypes.c_int * world.size)(*[2] * world.size)
    offsets = (ctypes.c_int * world.size)(*range(0, 2 * world.size, 2))
    request, done, status = (word * 1)(), (ctypes.c_int * 1)(), (word * 8)()
    progress = word.from_address(native.progress)
    progress.value += 1
    while lose:
        time.sleep(0.01)
    start(sent, 2, native.word, received, counts, offsets, native.word, native.comm, request)
    while test(request, done, status) == 0 and not done[0]:
        os.sched_yield()
    progress.value += 1
    return list(received)


def steps(world, batches, work=lambda: None):
    """Yield each step's checksums of the batch, as received by each rank."""
    if world.rank == 0:
        say("ready")
    for batch in batches if world.rank == 0 else iter(lambda: (world.receive(),), None):
        if world.rank == 0:
            world.send(batch)
        elif (batch := batch[0]) is None:
            return
        with world.stepping():
            work()
            checksums = gather(world, zlib.crc32(batch))
        yield checksums
    world.dismiss()


def walk(world, work, count=1):
    list(steps(world, [np.zeros(4, np.int32)] * count, work))


def on_last(world, action):
    return action if world.rank == world.size - 1 else lambda: None


def refuse():
    raise CpuinferError("no such model")


def converse(world):
    """Everything that ranks do together, reported as JSON."""
    report = {"shared": world.share("x" * 100_000 * world.rank + str(world.rank))}
    report["shared"] = [[len(text), text[-1]] for text in report["shared"]]
    world.place(1)
    placement = world.place(None)
    threads = {frozenset(os.sched_getaffinity(int(t))) for t in os.listdir("/proc/self/task")}
    report["cpus"] = world.share([placement.cpus, [sorted(cpus) for cpus in threads]])
    try:
        with world.together():
            on_last(world, refuse)()
            world.share("a collective that the failed rank never reaches")
    except CpuinferError as error:
        report["errors"] = world.share(str(error))
    batches = [np.arange(size, dtype=np.int32) for size in (1, 0, 300, 1_000_000, 7)]
    report["steps"] = list(steps(world, batches))
    report["burst"] = world.share(burst(world))
    if world.rank == 0:
        say(json.dumps(report))


def burst(world):
    """Messages with no gather between them, some too long for the mailbox, to a slow reader."""
    if world.rank:
        got = []
        while (words := world.receive()) is not None:
            got.append([len(words), int(words.sum())])
            on_last(world, lambda: time.sleep(0.001 * (len(got) % 3)))()
        return got
    for number in range(60):
        world.send(np.full(8170 + number % 10, number, np.int32))
        with world.stepping():
            time.sleep(0.001)
    return world.dismiss()


def idle(world, begin=lambda: None):
    stopping = threading.Event()
    world.on_failure(lambda message: say(f"told rank {world.rank}: {message}"))
    begin()

    def batches():
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        while not stopping.wait(0.2):
            world.watch_engine()
        yield np.zeros(4, np.int32)

    list(steps(world, batches()))


def busy(world):
    walk(world, lambda: time.sleep(0.01), count=10**6)


def slow(world):
    """A load, then a step, each longer than the quick watchdog's time."""

    def work():
        for _ in range(45):
            time.sleep(0.1)

    with world.together():
        on_last(world, lambda: time.sleep(4.5))()
    walk(world, on_last(world, work))


def loading(world):
    with world.together():
        if world.rank == 0:
            say("ready")
        time.sleep(600)


def latency(world):
    """Microseconds from `send` to the return of `receive`. The ranks must share a clock."""
    world.place(None)
    for name, gap, count in (("between steps", 0.0005, 1000), ("after idling", 0.03, 100)):
        times = []
        for step in range(count):
            if world.rank == 0:
                time.sleep(gap * (1 + step % 7 / 7))
                times.append(time.monotonic())
                world.send(np.zeros(64, np.int32))
            else:
                world.receive()
                times.append(time.monotonic())
            with world.stepping():
                gather(world, 0)
        world.dismiss() if world.rank == 0 else world.receive()
        sent, *received = np.array(world.share(times)) * 1e6
        median, high = np.percentile(np.max(received, axis=0) - sent, (50, 95))
        if world.rank == 0:
            say(f"{name}: median {median:.0f} us, 95th percentile {high:.0f} us")


def crash_in_thread(world):
    idle(world, on_last(world, threading.Thread(target=lambda: 1 / 0).start))


def refuse_on_rank_0_in_step(world):
    try:
        walk(world, refuse if world.rank == 0 else lambda: None)
    finally:
        if world.rank == 0:
            world.dismiss()


def refuse_on_rank_0_between_steps(world):
    (refuse if world.rank == 0 else world.receive)()


SCENES = {
    **{f.__name__: f for f in (converse, idle, busy, slow, loading, latency, crash_in_thread)},
    **{f.__name__: f for f in (refuse_on_rank_0_in_step, refuse_on_rank_0_between_steps)},
    "refuse": lambda world: refuse(),
    "refuse_on_last": lambda world: (on_last(world, refuse)(), world.share(None)),
    "refuse_in_step": lambda world: walk(world, on_last(world, refuse)),
    "crash_in_step": lambda world: walk(world, on_last(world, lambda: 1 / 0)),
    "hang_in_step": lambda world: walk(world, on_last(world, threading.Event().wait)),
    "hang_when_idle": lambda world: (world.watch_engine(), threading.Event().wait()),
    "lose_data": lambda world: walk(world, lambda: gather(world, 0, lose=True)),
    "nothing": lambda world: None,
}


def run(arguments, world):
    SCENES[arguments.scene](world)
    return 0


if __name__ == "__main__":
    parser = Parser(prog="program")
    parser.add_argument("scene", choices=SCENES)
    add_rank_flags(parser)
    sys.exit(run_command(parser, sys.argv[1:], run, [__file__]))
