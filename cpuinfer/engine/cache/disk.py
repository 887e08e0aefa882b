"""The prefix cache's tier on disk. It moves entries between files and idle pages, between steps.

Between steps, every page in the cache has been computed. Files are read and written on other
threads, and only the copies from and to pages happen on the engine's.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cpuinfer.engine.cache.entry_files import EntryFiles
from cpuinfer.engine.cache.prefix import Chain
from cpuinfer.engine.cache.states import StateCache
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.run.sizing import pages_for

_VERSION = 1  # Raise it when the bytes of an entry change their meaning.
_SAVING_SHARE = 0.015  # Of the steps' time, that saving may take on any thread.
_MOST_CREDIT_SECONDS = 0.02
_IDLE_SECONDS = 0.02  # Of a turn while no step runs.
_IN_FLIGHT = 8  # Entries that are being read for one prompt, or written.
_MOST_UNSAVED = 1 << 16  # Entries; older ones have probably left the cache.
_FIRST_BYTES_PER_SECOND = 1e9
_QUICK_SECONDS = 0.02  # A read that is expected to take no longer is always made.


class DiskStore(NamedTuple):
    files: EntryFiles
    model: str  # The digest of all that decides the model's state, beside a chain's keys.


class _Entry(NamedTuple):
    """A page or a snapshot."""

    group: int
    key: bytes
    used_at_ns: int


@dataclass(eq=False)
class Fetch:
    """The entries that one prompt waits for."""

    unread: deque[_Entry]
    reading: deque[tuple[_Entry, "Future[np.ndarray | None]"]] = field(default_factory=deque)

    @property
    def done(self) -> bool:
        return not (self.unread or self.reading)

    def cancel(self) -> None:
        self.unread.clear()
        self.reading.clear()


class DiskCache:
    def __init__(self, store: DiskStore, runner: Runner, memory: StateCache) -> None:
        self._files = store.files
        self._runner = runner
        self._memory = memory
        self._groups = runner.groups
        self._sizes = [group.entry_bytes for group in runner.portable]
        kinds = [(group.window, group.recurrent) for group in runner.groups]
        self._model = ascii((_VERSION, store.model, kinds, self._sizes)).encode()
        self._fetches: list[Fetch] = []
        self._bytes_per_second = _FIRST_BYTES_PER_SECOND
        self._unsaved: deque[_Entry] = deque(maxlen=_MOST_UNSAVED)
        self._writing: deque[Future[float]] = deque()  # Each gives its thread's time.
        self._used_at_ns: WeakKeyDictionary[Chain, int] = WeakKeyDictionary()
        self._credit = 0.0  # Seconds that saving may take now.
        self._readers = ThreadPoolExecutor(2, "kv-read")
        self._writer: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "kv-write")

    @property
    def busy(self) -> bool:
        return bool(self._fetches or self._writing or self._unsaved)

    def fetch(
        self, chain: Chain, cached: int, reusable: int, compute_seconds: Callable[[int], float]
    ) -> Fetch | None:
        """Start reading what lets a prompt resume after more than `cached` tokens, if that pays.

        `compute_seconds` estimates the time for so many further tokens.
        """
        point = self._furthest_point(chain, cached // PAGE_TOKENS, reusable // PAGE_TOKENS)
        if point * PAGE_TOKENS <= cached:
            return None
        entries = [e for e in self._entries(chain.keys, point, 0) if self._page_of(e) is None]
        seconds = sum(self._sizes[entry.group] for entry in entries) / self._bytes_per_second
        if seconds > max(_QUICK_SECONDS, compute_seconds(point * PAGE_TOKENS - cached)):
            self._note_speed(_FIRST_BYTES_PER_SECOND)  # So that a disk is tried again some day.
            return None
        self._fetches.append(Fetch(deque(entries)))
        return self._fetches[-1]

    def passed(self, chain: Chain, start: int, end: int) -> None:
        """Save at the marks among the tokens that a step has just computed."""
        for mark in chain.marks:
            if start < mark * PAGE_TOKENS <= end:
                self.save(chain, mark)

    def save(self, chain: Chain, point: int) -> None:
        """Have what a prompt needs to resume at this point saved, for as long as it is cached."""
        chain.key(point)
        used_at_ns = self._used_at_ns.setdefault(chain, time.time_ns())
        self._write_aside(self._find_unsaved, chain.keys[: point + 1], point, used_at_ns)

    def work(self, step_seconds: float, running: int) -> None:
        """Take a turn after a step of so many seconds, or with 0, in place of a step."""
        deadline = time.perf_counter() + (step_seconds or _IDLE_SECONDS)
        for fetch in self._fetches:
            self._advance(fetch, deadline, running, patient=not step_seconds)
        self._fetches = [fetch for fetch in self._fetches if not fetch.done]
        if step_seconds or self._fetches:
            self._credit = min(self._credit + _SAVING_SHARE * step_seconds, _MOST_CREDIT_SECONDS)
            while self._can_save() and self._credit > 0:
                self._save_next()
            return
        while self._can_save() and time.perf_counter() < deadline:
            self._save_next()
        if self._writing:
            wait([self._writing[0]], _IDLE_SECONDS)
        self._credit = 0.0

    def stop_threads(self) -> None:
        """Do all further work on the caller's thread, as the program may be exiting."""
        self._readers.shutdown(cancel_futures=True)
        if self._writer:
            self._writer.shutdown()
        self._writer = None
        self._fetches = []

    def _furthest_point(self, chain: Chain, cached: int, last: int) -> int:
        @cache
        def has(group: int, point: int) -> bool:
            entry = _Entry(group, chain.key(point), 0)
            return self._page_of(entry) is not None or self._name(entry) in self._files

        partial = []
        for index, group in enumerate(self._groups):
            if group.window or group.recurrent:
                partial.append(index)
                continue
            last = next((p for p in range(cached, last) if not has(index, p + 1)), last)
            chain.marks.add(last)  # Prompts part here, so the next one shall find all it needs.
        for point in range(last, cached, -1):
            if all(has(group, p) for group in partial for p in self._needed(group, point)[::-1]):
                return point
        return cached

    def _needed(self, group: int, point: int) -> range:
        """Return the points whose entries a sequence reads when it resumes at `point`."""
        kind = self._groups[group]
        behind = 1 if kind.recurrent else pages_for(kind.window - 1) if kind.window else point
        return range(max(point - behind, 0) + 1, point + 1)

    def _entries(self, keys: Sequence[bytes], point: int, used_at_ns: int) -> Iterator[_Entry]:
        """Yield the entries needed at a point. Later pages are dated older, to be evicted first."""
        for group in range(len(self._groups)):
            for needed in self._needed(group, point):
                yield _Entry(group, keys[needed], used_at_ns - 100 * needed)

    def _advance(self, fetch: Fetch, deadline: float, running: int, patient: bool) -> None:
        while not fetch.done:
            while fetch.unread and len(fetch.reading) < _IN_FLIGHT:
                entry = fetch.unread.popleft()
                fetch.reading.append((entry, self._readers.submit(self._read, entry)))
            entry, future = fetch.reading[0]
            left = deadline - time.perf_counter()
            if left <= 0 or not wait([future], left if patient else 0).done:
                return
            fetch.reading.popleft()
            pool, data = self._memory.pools[entry.group], future.result()
            if data is None or pool.available <= running:
                fetch.cancel()
            elif self._page_of(entry) is None:
                page = pool.take()
                self._runner.write_entry(entry.group, page, data)
                pool.publish(entry.key, page)
                pool.release(page)

    def _read(self, entry: _Entry) -> np.ndarray | None:
        started, size = time.perf_counter(), self._sizes[entry.group]
        data = self._files.read(self._name(entry), size)
        self._note_speed(size / (time.perf_counter() - started))
        return data

    def _note_speed(self, bytes_per_second: float) -> None:
        self._bytes_per_second += 0.05 * (bytes_per_second - self._bytes_per_second)

    def _can_save(self) -> bool:
        while self._writing and self._writing[0].done():
            self._credit -= self._writing.popleft().result()
        return bool(self._unsaved) and len(self._writing) < _IN_FLIGHT

    def _save_next(self) -> None:
        started, entry = time.perf_counter(), self._unsaved.popleft()
        page, name = self._page_of(entry), self._name(entry)
        if page is not None and name not in self._files:
            data = self._runner.read_entry(entry.group, page)
            self._write_aside(self._files.write, name, data, entry.used_at_ns)
        self._credit -= time.perf_counter() - started

    def _find_unsaved(self, keys: Sequence[bytes], point: int, used_at_ns: int) -> None:
        for entry in self._entries(keys, point, used_at_ns):
            if not self._files.touch(self._name(entry), entry.used_at_ns):
                self._unsaved.append(entry)

    def _write_aside(self, function: Callable[..., None], *arguments: Any) -> None:
        def timed() -> float:
            started = time.thread_time()
            function(*arguments)
            return time.thread_time() - started

        if self._writer:
            self._writing.append(self._writer.submit(timed))
        else:
            timed()

    def _page_of(self, entry: _Entry) -> int | None:
        return self._memory.pools[entry.group].cache.find(entry.key)

    def _name(self, entry: _Entry) -> str:
        return sha256(self._model + bytes([entry.group]) + entry.key).hexdigest()
