"""A compiled grammar as an engine constraint.

llguidance builds its lexer as masks need it, within limits, and its copies share one. So each
sequence compiles its own, and asks it for one mask after each of its own tokens and for no other.
Whether and where it fails then depends on those tokens alone. Drafts get another lexer.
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
# The time runs from when the mask was requested, so it bounds a step's wait for all masks together.
_MASK_WAIT_SECONDS = 0.002
_STARTING = threading.Lock()  # The size of a new thread's stack is the process's setting.


class DaemonPool:
    """A thread pool that starts threads as needed and never holds up the process's exit."""

    def __init__(self, count: int, stack: int = 0) -> None:
        self._count = count
        self._stack = stack
        self._started = 0
        self._idle = threading.Semaphore(0)
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self.close = weakref.finalize(self, self._queue.put, None)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((future, work))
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
        return future


def _serve(queue: SimpleQueue[Any], idle: threading.Semaphore) -> None:
    while (item := queue.get()) is not None:
        future, work = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # A panic in Rust is no Exception.
                future.set_exception(error)
        del item, future, work
        idle.release()
    queue.put(None)


class CompiledGrammar:
    """A constraint at a grammar's start. `build` compiles it anew, on a thread of the pool."""

    def __init__(
        self, build: Callable[[], Any], compile_pool: DaemonPool, mask_pool: DaemonPool
    ) -> None:
        self.build = build
        self.compile_pool = compile_pool
        self.mask_pool = mask_pool
        self._unused = [build()]  # It serves the first sequence.
        self.first_mask = _mask(self._unused[0])

    def fork(self) -> "_SeqPosition":
        return _SeqPosition(self, self._unused.pop() if self._unused else None)

    def allowed(self) -> np.ndarray:
        return self.first_mask

    def advance(self, token: int) -> None:
        raise AssertionError("only a fork advances")


class _Position:
    """A position in a grammar. Its matcher is touched by one task at a time, in order."""

    def __init__(self, grammar: CompiledGrammar, draft_lexer: "_DraftLexer") -> None:
        self._grammar = grammar
        self._draft_lexer = draft_lexer
        self._tokens: list[int] = []
        self._consumed = 0
        self._mask = grammar.first_mask  # After `_consumed` tokens.
        self._future: Future[None] | None = None
        self._deadline = 0.0

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        if self._future is None:
            self._request_mask()

    def allowed(self) -> np.ndarray | None:
        while self._future is not None or self._consumed < len(self._tokens):
            future = self._future or self._request_mask()
            try:
                future.result(max(0.0, self._deadline - time.monotonic()))
            except TimeoutError:
                return None
            except CpuinferError as error:
                raise CpuinferError(f"The grammar cannot go on: {error}") from None
            self._future = None
        return self._mask

    def _request_mask(self) -> Future[None]:
        pool = self._grammar.compile_pool if self._must_compile() else self._grammar.mask_pool
        self._deadline = time.monotonic() + _MASK_WAIT_SECONDS
        self._future = pool.submit(partial(_if_wanted, weakref.ref(self), len(self._tokens)))
        return self._future

    def _draft(self, accepted: int) -> "_DraftPosition":
        draft = _DraftPosition(self._grammar, self._draft_lexer, accepted)
        draft._tokens = self._tokens.copy()
        if self._future is None:
            draft._consumed, draft._mask = self._consumed, self._mask
        return draft

    def _must_compile(self) -> bool:
        raise NotImplementedError

    def _consume(self, count: int) -> None:
        """Advance the matcher towards the mask after `count` tokens."""
        raise NotImplementedError


def _if_wanted(position: weakref.ref[_Position], count: int) -> None:
    """Compute a mask, unless its sequence has ended or was cancelled."""
    if wanted := position():
        wanted._consume(count)


class _SeqPosition(_Position):
    """The position of one sequence.

    When its lexer is used up, it takes a new one. It fails if that lasts under two masks.
    """

    def __init__(self, grammar: CompiledGrammar, matcher: Any) -> None:
        super().__init__(grammar, _DraftLexer(grammar))
        self._matcher = matcher
        self._renewed = -2  # After how many tokens.

    def fork(self) -> "_DraftPosition":
        return self._draft(len(self._tokens))

    def _must_compile(self) -> bool:
        return self._matcher is None

    def _consume(self, count: int) -> None:
        if self._matcher is None:
            self._matcher = self._grammar.build()
            if self._renewed >= 0:
                self._matcher.consume_tokens(self._tokens[: self._consumed])
            else:
                _mask(self._matcher)  # As the first sequence's has done.
        while self._consumed < count:
            self._matcher.consume_token(self._tokens[self._consumed])
            try:
                self._mask = _mask(self._matcher)
            except CpuinferError:
                if self._consumed < self._renewed + 2:
                    raise
                self._matcher = None
                self._renewed = self._consumed
                return
            self._consumed += 1


class _DraftPosition(_Position):
    """The position after draft tokens, which follow the sequence's first `accepted` tokens."""

    def __init__(self, grammar: CompiledGrammar, draft_lexer: "_DraftLexer", accepted: int) -> None:
        super().__init__(grammar, draft_lexer)
        self._accepted = accepted
        self._matcher: Any = None

    def fork(self) -> "_DraftPosition":
        return self._draft(self._accepted)

    def _must_compile(self) -> bool:
        return self._matcher is None and not self._draft_lexer.is_compiled

    def _consume(self, count: int) -> None:
        start = self._consumed
        if self._matcher is None:
            start = self._accepted
            self._matcher = self._draft_lexer.copy(self._tokens[:start])
        self._matcher.consume_tokens(self._tokens[start:count])
        self._mask = _mask(self._matcher)
        self._consumed = count


class _DraftLexer:
    """Follows one sequence on the lexer that its drafts use. Once that is spent, they all fail."""

    def __init__(self, grammar: CompiledGrammar) -> None:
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
                raise CpuinferError("the sequence has gone past this draft")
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
    """Return the cause in llguidance's report, which goes on to quote the grammar."""
    first, *rest = report.strip().splitlines()
    if first.startswith("NoExtension"):
        return "no text satisfies it"
    if "grammar.symbols.len()" in first:
        return "it is too large"
    detail = "".join(line.removeprefix("error:") for line in rest if line.startswith("error:"))
    return (first + detail)[:300]
