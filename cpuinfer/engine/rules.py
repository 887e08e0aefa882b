"""A request's large fields, in the forms that steps use."""

from collections.abc import Iterable, Sequence

import numpy as np

from cpuinfer.engine.cache.prefix import root_key
from cpuinfer.model.run.batch import Biases
from cpuinfer.sampling_params import SamplingParams


class Rules:
    """Token sets and biases, made off the engine's thread and shared by a call's sequences."""

    def __init__(
        self,
        params: SamplingParams,
        salt: str | None = None,
        eos_ids: frozenset[int] = frozenset(),
        vocab_size: int = 0,
    ) -> None:
        self.params = params
        self.root_key = root_key(salt)
        self.biases = Biases.of(params.logit_bias) if params.logit_bias else None
        self.stop_ids = frozenset(params.stop_token_ids)
        self.end_ids = self.stop_ids | eos_ids
        # As in transformers and llama.cpp, an id outside the vocabulary suppresses nothing.
        always = {token for token in params.suppress_tokens if 0 <= token < vocab_size}
        at_first = {token for token in params.begin_suppress_tokens if 0 <= token < vocab_size}
        if params.allowed_token_ids:
            always |= set(range(vocab_size)).difference(params.allowed_token_ids)
        self._later_bans = _Bans(always, self.end_ids)
        self._first_bans = _Bans(always | at_first, self.end_ids) if at_first else self._later_bans

    def banned(self, generated: int, mask: np.ndarray | None) -> np.ndarray | None:
        """Return the tokens that may not follow an answer of this length, in ascending order."""
        bans = self._later_bans if generated else self._first_bans
        # A complete constraint wins over min_tokens.
        if generated < self.params.min_tokens and (mask is None or bans.may_go_on(mask)):
            return bans.with_end_ids
        return bans.suppressed


class BadWords:
    """Bans the last token of each word, wherever an answer ends with the word's other tokens."""

    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}
        for *start, last in filter(None, words):
            self._last_tokens.setdefault(tuple(start), []).append(last)
        self._lengths = sorted({len(start) for start in self._last_tokens})

    def added_to(
        self, banned: np.ndarray | None, history: Sequence[int], generated: int
    ) -> np.ndarray | None:
        """Add to the `banned` tokens, after a history whose last so many tokens are the answer."""
        ends = (tuple(history[len(history) - n :]) for n in self._lengths if n <= generated)
        more = [token for end in ends for token in self._last_tokens.get(end, ())]
        if not more:
            return banned
        return np.union1d(more, more if banned is None else banned).astype(np.int32)


class _Bans:
    """The suppressed tokens at some positions of an answer, without and with those that end it."""

    def __init__(self, suppressed: set[int], end_ids: frozenset[int]) -> None:
        self.suppressed = np.array(sorted(suppressed), np.int32) if suppressed else None
        self.with_end_ids = np.array(sorted(suppressed | end_ids), np.int32)
        bits = np.packbits(np.bincount(self.with_end_ids), bitorder="little")
        self._other_bits = ~int.from_bytes(bits.tobytes(), "little")

    def may_go_on(self, mask: np.ndarray) -> bool:
        """Whether the mask allows a token that is not suppressed and ends nothing."""
        return int.from_bytes(mask.tobytes(), "little") & self._other_bits != 0
