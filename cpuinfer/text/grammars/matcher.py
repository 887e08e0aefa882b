"""A compiled grammar as an engine constraint.

llguidance builds its lexer as masks need it, within limits, and its copies share one. So each
choice compiles its own, and asks it for one mask after each of its own tokens and for no other.
Whether and where it fails then depends on those tokens alone. Guesses get another lexer.
"""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from cpuinfer.errors import CpuinferError

T = TypeVar("T")
# Most masks take less than this many seconds, and waiting for one is cheaper than missing a step.
# The time runs from when the mask was ordered, so it bounds a step's wait for all masks together.
_PATIENCE = 0.002
_STARTING = threading.Lock()  # The size of a new thread's stack is the process's setting.


class Threads:
    """A pool whose threads start as needed and, unlike the library's, never hold up the exit."""

    def __init__(self, count: int, stack: int = 0) -> None:
        self._count, self._stack = count, stack
        self._started = 0
        self._idle = threading.Semaphore(0)
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self.close = weakref.finalize(self, self._queue.put, None)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        job: Future[T] = Future()
        self._queue.put((job, work))
        if not self._idle.acquire(blocking=False):
            with _STARTING:
                if self._started < self._count:
                    self._started += 1
                    usual = threading.stack_size(self._stack)
                    try:
                        shared = (self._queue, self._idle)
                        threading.Thread(target=_serve, args=shared, daemon=True).start()
                    finally:
                        threading.stack_size(usual)
        return job


def _serve(queue: SimpleQueue[Any], idle: threading.Semaphore) -> None:
    while (item := queue.get()) is not None:
        job, work = item
        if job.set_running_or_notify_cancel():
            try:
                job.set_result(work())
            except BaseException as error:  # A panic in Rust is no Exception.
                job.set_exception(error)
        del item, job, work
        idle.release()
    queue.put(None)


class Compiled:
    """A grammar at its start. `build` compiles it anew, and needs one of `compilers`."""

    def __init__(self, build: Callable[[], Any], compilers: Threads, maskers: Threads) -> None:
        self.build, self.compilers, self.maskers = build, compilers, maskers
        self._unused = [build()]  # It serves the first choice.
        self.first_mask = _mask(self._unused[0])

    def fork(self) -> "_Choice":
        return _Choice(self, self._unused.pop() if self._unused else None)

    def allowed(self) -> np.ndarray:
        return self.first_mask

    def advance(self, token: int) -> None:
        raise AssertionError("only a fork advances")


class _Place:
    """A place in a grammar. Its matcher is touched by one job at a time, in order."""

    def __init__(self, grammar: Compiled, trail: "_Trail") -> None:
        self._grammar, self._trail = grammar, trail
        self._tokens: list[int] = []
        self._consumed = 0
        self._mask = grammar.first_mask  # After `_consumed` tokens.
        self._job: Future[None] | None = None
        self._deadline = 0.0

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        if self._job is None:
            self._order()

    def allowed(self) -> np.ndarray | None:
        while self._job is not None or self._consumed < len(self._tokens):
            job = self._job or self._order()
            try:
                job.result(max(0.0, self._deadline - time.monotonic()))
            except TimeoutError:
                return None
            except CpuinferError as error:
                raise CpuinferError(f"The grammar cannot go on: {error}") from None
            self._job = None
        return self._mask

    def _order(self) -> Future[None]:
        threads = self._grammar.compilers if self._must_compile() else self._grammar.maskers
        self._deadline = time.monotonic() + _PATIENCE
        self._job = threads.submit(partial(_if_wanted, weakref.ref(self), len(self._tokens)))
        return self._job

    def _guess(self, certain: int) -> "_Guess":
        guess = _Guess(self._grammar, self._trail, certain)
        guess._tokens = self._tokens.copy()
        if self._job is None:
            guess._consumed, guess._mask = self._consumed, self._mask
        return guess

    def _must_compile(self) -> bool:
        raise NotImplementedError

    def _consume(self, count: int) -> None:
        """Go on towards the mask after `count` tokens."""
        raise NotImplementedError


def _if_wanted(place: weakref.ref[_Place], count: int) -> None:
    """A choice that has ended or was cancelled costs nothing more."""
    if wanted := place():
        wanted._consume(count)


class _Choice(_Place):
    """When its lexer is used up, it takes a new one. It fails if that lasts under two masks."""

    def __init__(self, grammar: Compiled, matcher: Any) -> None:
        super().__init__(grammar, _Trail(grammar))
        self._matcher = matcher
        self._renewed = -2  # After how many tokens.

    def fork(self) -> "_Guess":
        return self._guess(len(self._tokens))

    def _must_compile(self) -> bool:
        return self._matcher is None

    def _consume(self, count: int) -> None:
        if self._matcher is None:
            self._matcher = self._grammar.build()
            if self._renewed >= 0:
                self._matcher.consume_tokens(self._tokens[: self._consumed])
            else:
                _mask(self._matcher)  # As the first choice's has done.
        while self._consumed < count:
            self._matcher.consume_token(self._tokens[self._consumed])
            try:
                self._mask = _mask(self._matcher)
            except CpuinferError:
                if self._consumed < self._renewed + 2:
                    raise
                self._matcher, self._renewed = None, self._consumed
                return
            self._consumed += 1


class _Guess(_Place):
    """Tokens that may follow a choice's own, which are the first `certain`."""

    def __init__(self, grammar: Compiled, trail: "_Trail", certain: int) -> None:
        super().__init__(grammar, trail)
        self._certain = certain
        self._matcher: Any = None

    def fork(self) -> "_Guess":
        return self._guess(self._certain)

    def _must_compile(self) -> bool:
        return self._matcher is None and not self._trail.is_compiled

    def _consume(self, count: int) -> None:
        start = self._consumed
        if self._matcher is None:
            self._matcher, start = self._trail.copy(self._tokens[: self._certain]), self._certain
        self._matcher.consume_tokens(self._tokens[start:count])
        self._mask, self._consumed = _mask(self._matcher), count


class _Trail:
    """Follows one choice on the lexer that its guesses use. Once that is spent, they all fail."""

    def __init__(self, grammar: Compiled) -> None:
        self._build = grammar.build
        self._lock = threading.Lock()
        self._matcher: Any = None
        self._length = 0

    @property
    def is_compiled(self) -> bool:
        return self._matcher is not None

    def copy(self, tokens: list[int]) -> Any:
        with self._lock:
            if len(tokens) < self._length:
                raise CpuinferError("the choice has gone past this guess")
            self._matcher = self._matcher or self._build()
            self._matcher.consume_tokens(tokens[self._length :])
            self._length = len(tokens)
            return self._matcher.deep_copy()


def _mask(matcher: Any) -> np.ndarray:
    words = matcher.compute_bitmask()
    if matcher.is_error():
        raise CpuinferError(first_line(matcher.get_error()))
    return np.frombuffer(words, np.uint32)


def first_line(report: str) -> str:
    """The cause in llguidance's report, which goes on to quote the grammar."""
    first, *rest = report.strip().splitlines()
    if first.startswith("NoExtension"):
        return "no text satisfies it"
    if "grammar.symbols.len()" in first:
        return "it is too large"
    detail = "".join(line.removeprefix("error:") for line in rest if line.startswith("error:"))
    return (first + detail)[:300]
