"""Drafts from a sequence's own text: what followed its last tokens before may follow them again."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from cpuinfer.engine.sequence import Seq
from cpuinfer.engine.speculation.drafts import DraftRequest, DraftToken, Rate
from cpuinfer.engine.speculation.pacer import Pacer

_LENGTHS = (2, 3, 4, 6, 8, 12, 16)  # Of the endings that are looked for.
_WINDOW = 32768  # Tokens that a search looks back, which bounds its time.


@dataclass(slots=True)
class _Text:
    characters: str = ""  # One a token, so that a search runs in C and needs no index.
    guess: int = 0  # The token expected after them,
    matched: int = 0  # from a match this long; 0 for none.


class NgramDrafter:
    def __init__(self) -> None:
        self._texts: dict[Seq, _Text] = {}
        # By a match's length, how often it goes on. Guesses that were not run are counted too.
        self._rates = [Rate(length / (length + 4)) for length in range(_LENGTHS[-1] + 1)]

    def propose(
        self, wishes: Sequence[DraftRequest], pacer: Pacer | None
    ) -> list[list[DraftToken]]:
        return [self._continue(*wish) for wish in wishes]

    def forget(self, choice: Seq) -> None:
        self._texts.pop(choice, None)

    def _continue(self, choice: Seq, length: int) -> list[DraftToken]:
        text = self._texts.get(choice) or self._texts.setdefault(choice, _Text())
        tokens = choice.tokens
        new = tokens[len(text.characters) :]
        if text.matched and new:
            self._rates[text.matched].observe(new[0] == text.guess)
        text.characters += "".join([chr(token % sys.maxunicode) for token in new])
        source, text.matched = _longest_match(text.characters)
        if not text.matched:
            return []

        guesses, chance, period = [], 1.0, len(tokens) - source
        for ahead in range(length):
            chance *= self._rates[_class(text.matched + ahead)].value
            guesses.append(DraftToken(tokens[source + ahead % period], chance))
        text.guess = guesses[0].token
        return guesses


def _class(length: int) -> int:
    return next(known for known in reversed(_LENGTHS) if known <= length)


def _longest_match(text: str) -> tuple[int, int]:
    """Where the latest earlier copy of the text's ending ends, and its length."""
    start, end, matched = max(0, len(text) - _WINDOW), len(text) - 1, 0
    for length in _LENGTHS:
        found = text.rfind(text[-length:], start, end)
        if found < 0:
            break
        end, matched = found + length, length
    return end, matched
