"""Drafts from a sequence's own text: what followed its last tokens before may follow them again."""

from collections.abc import Sequence
from dataclasses import dataclass

from cpuinfer.engine.prediction import as_characters
from cpuinfer.engine.sequence import Seq
from cpuinfer.engine.speculation.drafts import DraftRequest, DraftToken, Rate
from cpuinfer.engine.speculation.pacer import Pacer

_LENGTHS = (2, 3, 4, 6, 8, 12, 16)  # Of the endings that are looked for.
_WINDOW = 32768  # Tokens that a search looks back, which bounds its time.


@dataclass(slots=True)
class _Text:
    characters: str = ""
    expected: int = 0  # The token expected after them,
    matched: int = 0  # from a match this long; 0 for none.


class NgramDrafter:
    def __init__(self) -> None:
        self._texts: dict[Seq, _Text] = {}
        # By a match's length, how often it goes on. Drafts that were not run are counted too.
        self._rates = [Rate(length / (length + 4)) for length in range(_LENGTHS[-1] + 1)]

    def propose(
        self, requests: Sequence[DraftRequest], pacer: Pacer | None
    ) -> list[list[DraftToken]]:
        return [self._continue(*request) for request in requests]

    def forget(self, seq: Seq) -> None:
        self._texts.pop(seq, None)

    def _continue(self, seq: Seq, length: int) -> list[DraftToken]:
        text = self._texts.get(seq) or self._texts.setdefault(seq, _Text())
        tokens = seq.tokens
        new = tokens[len(text.characters) :]
        if text.matched and new:
            self._rates[text.matched].observe(new[0] == text.expected)
        text.characters += as_characters(new)
        source, text.matched = _longest_match(text.characters)
        if not text.matched:
            return []

        draft = []
        chance = 1.0
        period = len(tokens) - source
        for ahead in range(length):
            chance *= self._rates[_class(text.matched + ahead)].value
            draft.append(DraftToken(tokens[source + ahead % period], chance))
        text.expected = draft[0].token
        return draft


def _class(length: int) -> int:
    return next(known for known in reversed(_LENGTHS) if known <= length)


def _longest_match(text: str) -> tuple[int, int]:
    """Find the latest earlier copy of the text's ending. Returns its end and its length."""
    start, end = max(0, len(text) - _WINDOW), len(text) - 1
    matched = 0
    for length in _LENGTHS:
        found = text.rfind(text[-length:], start, end)
        if found < 0:
            break
        end, matched = found + length, length
    return end, matched
