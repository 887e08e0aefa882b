"""The grammar compiler. llguidance runs on worker threads, never on the engine's."""

import re
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cpuinfer.engine.request import Constraint
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.text.grammars.matcher import CompiledGrammar, DaemonPool, first_line
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

LEXER_STATES = 50_000  # For each choice, of about 500 bytes each.
# Bytes, touched only as used. Overflowing the stack would end the process, and the usual 8 MB hold
# less than the deepest schema that `SchemaLimits` lets through.
_COMPILER_STACK = 256 << 20
_POLL = 0.05  # Seconds between looks at whether a client has left.


@dataclass(frozen=True)
class Grammar:
    """A grammar's source, and what to blame if it does not compile."""

    source: str  # As llguidance reads one.
    param: str  # The request's field to blame,
    subjects: Mapping[int, str] = field(default_factory=dict)  # or what a line's schema belongs to.
    checks: tuple["Grammar", ...] = ()  # Grammars that must compile too, but constrain nothing.


class Grammars:
    """Compiles grammars for one tokenizer. All limits count work, not time, so results repeat."""

    def __init__(
        self, tokenizer: Tokenizer, eos_ids: Iterable[int], lexer_states: int = LEXER_STATES
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = sorted(eos_ids)
        self._lexer_states = lexer_states
        self._trie: Any = None
        self._building = threading.Lock()
        self._closed = False
        # Each kind of work has its threads, and several, so that a slow piece delays little else.
        self._compile_pool = DaemonPool(2, _COMPILER_STACK)
        self._recompile_pool = DaemonPool(2, _COMPILER_STACK)
        self._mask_pool = DaemonPool(8)

    def compile(self, grammar: Grammar, gone: threading.Event | None = None) -> Constraint:
        """Compile a grammar into a constraint, which is only ever forked.

        This may be slow, but gives up once `gone` is set.
        """
        if not self._eos_ids:
            raise RequestError(
                f"`{grammar.param}` needs a model that has an EOS token.", grammar.param
            )
        for check in grammar.checks:
            self.compile(check, gone)
        build = partial(self._matcher, grammar.source)
        future = self._compile_pool.submit(
            partial(CompiledGrammar, build, self._recompile_pool, self._mask_pool)
        )
        while not (self._closed or (gone and gone.is_set())):
            try:
                return future.result(_POLL)
            except TimeoutError:
                continue
            except (CpuinferError, ValueError) as error:
                place = re.match(r"at (\d+)\(\d+\): ", str(error))
                subject = grammar.subjects.get(int(place[1]) if place else 0, f"`{grammar.param}`")
                cause = str(error)[place.end() if place else 0 :]
                raise RequestError(
                    f"{subject} cannot be enforced: {cause}", grammar.param
                ) from None
        future.cancel()
        raise CpuinferError("The request was given up while its grammar compiled.")

    def close(self) -> None:
        self._closed = True
        for pool in self._compile_pool, self._recompile_pool, self._mask_pool:
            pool.close()

    def _matcher(self, source: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_lexer_states=self._lexer_states, verbose_errors=False)
        return LLMatcher(self._token_trie(), source, log_level=0, limits=limits)

    def _token_trie(self) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._building:
            if self._trie is None:
                wrapper = TokenizerWrapper(_TokenizerAdapter(self._tokenizer, self._eos_ids))
                self._trie = LLTokenizer(
                    wrapper, eos_token=self._eos_ids, slices=LLTokenizer.json_slices()
                )
            return self._trie


def compile_error(source: str) -> str:
    """Return why a grammar of one shallow rule does not compile; empty if it does."""
    from llguidance import LLMatcher

    failed, reports = LLMatcher.validate_grammar_with_warnings(source)
    return re.sub(r"^at \d+\(\d+\): ", "", first_line(reports[0])) if failed else ""


class _TokenizerAdapter:
    """Adapts our tokenizer to llguidance, with the very bytes that the detokenizer gives."""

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
        """Return the ids of text that the grammar forces."""
        ids = self._tokenizer.encode_midway(data.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]
