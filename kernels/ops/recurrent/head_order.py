"""Heads in another order, for a matrix whose columns cannot be moved."""

from cpuinfer.kernels.runtime.plan import Operation, Rows, row, row_tasks, task_rows
from cpuinfer.kernels.simd.native import Bytes


class TileHeads(Operation):
    """Reorders `groups` of heads into the first head of each, then the second, and so on."""

    x: Rows
    size: int
    groups: int
    out: Rows

    def tasks(self, threads: int) -> int:
        return row_tasks(self.out)

    def run(self, task: int, scratch: Bytes) -> None:
        size, heads = self.size, self.x.width // self.size
        for index in task_rows(self.out, task):
            for head in range(heads):
                group, place = divmod(head, heads // self.groups)
                source = row(self.x, index) + head * size
                target = row(self.out, index) + (place * self.groups + group) * size
                for k in range(size):
                    target[k] = source[k]
