"""Grammars as engine constraints. llguidance runs on worker threads, never on the engine's."""

import re
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from cpuinfer.engine.request import Constraint
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.text.tokenizer import Tokenizer

_WORKERS = 8  # They start as needed. With several, a slow mask delays only its own choice.
# Most masks take less than this many seconds, and waiting for one is cheaper than missing a step.
# The time runs from when the mask was ordered, so it bounds a step's wait for all masks together.
_PATIENCE = 0.002
# Bytes, touched only as used. Overflowing the stack would end the process, and the usual 8 MB hold
# less than the deepest schema that `cpuinfer.text.schema` lets through.
_COMPILER_STACK = 256 << 20


class Grammars:
    """Compiles grammars for one tokenizer. All limits count work, not time, so results repeat."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = sorted(eos_ids)
        self._trie: Any = None
        self._building, self._starting = threading.Lock(), threading.Lock()
        self._workers = ThreadPoolExecutor(_WORKERS, "grammar")

    def compile(self, grammar: str, param: str = "response_format") -> Constraint:
        """May be slow. The result is only ever forked, so it can serve many requests."""
        if not self._eos_ids:
            raise RequestError(f"`{param}` needs a model that has an EOS token.", param)
        with ThreadPoolExecutor(1, "compiler") as compiler:
            with self._starting:
                usual = threading.stack_size(_COMPILER_STACK)
                try:
                    job = compiler.submit(self._compile, grammar)
                finally:
                    threading.stack_size(usual)
            try:
                return job.result()
            except (CpuinferError, ValueError) as error:
                raise RequestError(f"`{param}` cannot be enforced: {error}", param) from None

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _compile(self, grammar: str) -> Constraint:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._token_trie(), grammar, log_level=0, limits=limits)
        return _Matcher(self._workers, matcher, _mask(matcher))

    def _token_trie(self) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._building:
            if self._trie is None:
                spellings = TokenizerWrapper(_Spellings(self._tokenizer, self._eos_ids))
                self._trie = LLTokenizer(
                    spellings, eos_token=self._eos_ids, slices=LLTokenizer.json_slices()
                )
            return self._trie


class _Spellings:
    """Our tokenizer as llguidance reads one. It matches the very bytes that the reader decodes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_ids[0]
        spelled = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
        silent = tokenizer.special_ids.union(eos_ids)
        # A token that adds no text is allowed only where a grammar names its id.
        self.special_token_ids = [i for i, data in enumerate(spelled) if i in silent or not data]
        for token in self.special_token_ids:
            spelled[token] = b"<%d>" % token
        self.tokens = spelled
        self._by_byte = {data[0]: token for token, data in enumerate(spelled) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Ids for text that the grammar forces, in the middle of an answer."""
        # The second try keeps SentencePiece's leading space away from the text.
        for lead in ("", "\n"):
            ids = self._tokenizer.encode_parts([lead + data.decode(errors="replace")], "grammar")
            start, length = len(ids), 0
            while start and length < len(data) and ids[start - 1] < len(self.tokens):
                start -= 1
                length += len(self.tokens[ids[start]])
            if b"".join(self.tokens[token] for token in ids[start:]) == data:
                return ids[start:]
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]


class _Matcher:
    """One place in a grammar. Its llguidance matcher is touched by one job at a time, in order."""

    def __init__(self, workers: ThreadPoolExecutor, shared: Any, mask: np.ndarray) -> None:
        self._workers = workers
        self._shared = shared  # At the grammar's start; it is only copied.
        self._own: Any = None
        self._tokens: list[int] = []
        self._consumed = 0
        self._mask = mask  # After `_consumed` tokens.
        self._first_mask = mask
        self._job: Future[None] | None = None
        self._deadline = 0.0

    def fork(self) -> "_Matcher":
        twin = _Matcher(self._workers, self._shared, self._first_mask)
        twin._tokens = self._tokens.copy()
        if self._job is None and self._own is not None:  # Otherwise it reads them from the start.
            twin._own = self._own.deep_copy()
            twin._consumed, twin._mask = self._consumed, self._mask
        return twin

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
            self._job = None
        return self._mask

    def _order(self) -> Future[None]:
        self._deadline = time.monotonic() + _PATIENCE
        self._job = self._workers.submit(self._consume, self._tokens[self._consumed :])
        return self._job

    def _consume(self, tokens: list[int]) -> None:
        if self._own is None:
            self._own = self._shared.deep_copy()
        self._own.consume_tokens(tokens)
        try:
            self._mask = _mask(self._own)
        except CpuinferError as error:
            raise CpuinferError(f"The grammar cannot go on: {error}") from None
        self._consumed += len(tokens)


def _mask(matcher: Any) -> np.ndarray:
    words = matcher.compute_bitmask()
    if matcher.is_error():
        raise CpuinferError(_cause(matcher.get_error()))
    return np.frombuffer(words, np.uint32)


def _cause(report: str) -> str:
    """One line of llguidance's report, which goes on to quote the grammar."""
    first, *rest = report.strip().splitlines()
    if first.startswith("NoExtension"):
        return "no text satisfies it"
    detail = "".join(line.removeprefix("error:") for line in rest if line.startswith("error:"))
    return (re.sub(r"^at \d+\(\d+\): ", "", first) + detail)[:300]
