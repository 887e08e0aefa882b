"""Threads for work that would stall the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

SMALL_BYTES = 2**13  # Less is done sooner than it is handed over.
HUGE_BYTES = 2**20


class Workers:
    """Each kind of work has its own threads, so a slow kind delays no other."""

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(2, "text")
        self._grammars = ThreadPoolExecutor(2, "grammar")
        # One at a time: tokenising takes a hundred times the text's size in memory.
        self._huge = ThreadPoolExecutor(1, "huge")

    async def run(self, size: int, work: Callable[..., T], *args: Any, grammar: bool = False) -> T:
        """Do `work` on about `size` bytes. A `grammar`'s cost does not follow from its size."""
        if size < SMALL_BYTES and not grammar:
            return work(*args)
        pool = self._huge if size >= HUGE_BYTES else self._grammars if grammar else self._ordinary
        return await asyncio.get_running_loop().run_in_executor(pool, work, *args)

    def close(self) -> None:
        for pool in (self._ordinary, self._grammars, self._huge):
            pool.shutdown(wait=False, cancel_futures=True)
