"""Worker threads for the parts of a request that would stall the event loop."""

import asyncio
import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

THREAD_PREFIX = "request"  # The name of every worker thread starts with this.
_SMALL_BYTES = 2**13  # Less is done sooner than it is handed over.
_LARGE_BYTES = 2**18
_HUGE_BYTES = 2**20
# glibc keeps what each thread has freed, unless asked.
_release_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


class Workers:
    """A thread pool for each kind of work, so that a slow kind delays no other."""

    def __init__(self) -> None:
        self._text = ThreadPoolExecutor(2, f"{THREAD_PREFIX} text")
        self._slow = ThreadPoolExecutor(8, f"{THREAD_PREFIX} slow")
        self._huge = ThreadPoolExecutor(1, f"{THREAD_PREFIX} huge")  # One, to bound their memory.

    async def run(self, size: int, work: Callable[[], T], *, slow: bool = False) -> T:
        """Do `work` on about `size` bytes. A grammar or an image is `slow` at any size."""
        if size >= _HUGE_BYTES:
            pool = self._huge
        elif slow:
            pool = self._slow
        elif size >= _SMALL_BYTES:
            pool = self._text
        else:
            return work()

        def job() -> T:
            try:
                return work()
            finally:
                if size >= _LARGE_BYTES:
                    _release_memory(0)

        return await asyncio.get_running_loop().run_in_executor(pool, job)

    def close(self) -> None:
        for pool in (self._text, self._slow, self._huge):
            pool.shutdown(wait=False, cancel_futures=True)
