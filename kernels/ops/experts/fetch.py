"""Asks the operating system for the experts that a step has chosen, when they lie in a file."""

import ctypes
import mmap

from cpuinfer.kernels.matmul.linear import ExpertRows
from cpuinfer.kernels.matmul.matrix import PackedMatrix
from cpuinfer.kernels.runtime.plan import Operation
from cpuinfer.kernels.simd.native import Bytes, address, call

_MADVISE = ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0
_WILL_NEED = mmap.MADV_WILLNEED
_PIECE_BYTES = 128 << 10  # Linux may cut a longer request short.


class FetchExperts(Operation):
    """Starts the reads of all chosen experts at once. Faults would wait for each page in turn."""

    weights: PackedMatrix
    experts: ExpertRows
    madvise: int = _MADVISE
    page_bytes: int = mmap.PAGESIZE

    def tasks(self, threads: int) -> int:
        return self.experts.count

    def run(self, task: int, scratch: Bytes) -> None:
        size = self.weights.panels * self.weights.panel_bytes
        first = address(self.weights.data) + self.experts.expert[task] * size
        for start in range(first - first % self.page_bytes, first + size, _PIECE_BYTES):
            call(self.madvise, start, min(_PIECE_BYTES, first + size - start), _WILL_NEED)
