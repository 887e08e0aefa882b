"""Runs a long operation in slices, so that the threads can do other work between them."""

from cpuinfer.kernels.runtime.plan import Entry, Operation
from cpuinfer.kernels.runtime.work_stealing import count_tasks
from cpuinfer.kernels.simd.native import Bytes, call

PARTS = 4096  # A slice is a range of these parts of an operation.
_TASKS_PER_THREAD = 4  # At least, or threads would spend much of a slice waiting for each other.


class Slice(Operation):
    """Runs some of another operation's tasks. Slices must cover it in order, from 0 to `PARTS`.

    The last slice always has the last task, so ranks reach a lone task, such as a gather, together.
    """

    entry: Entry
    first_part: int = 0
    stop_part: int = 0
    task_count: int = 0
    first_task: int = 0
    stop_task: int = 0

    def tasks(self, threads: int) -> int:
        if self.first_part == 0:
            self.task_count = count_tasks(self.entry.tasks, self.entry.arguments, threads)
            self.stop_task = 0
        stop = self.task_count * self.stop_part // PARTS
        if self.stop_part < PARTS:
            stop -= stop % (_TASKS_PER_THREAD * threads)
        self.first_task = self.stop_task
        self.stop_task = max(self.first_task, stop)
        return self.stop_task - self.first_task

    def run(self, task: int, scratch: Bytes) -> None:
        call(self.entry.run, self.entry.arguments, self.first_task + task, scratch)
