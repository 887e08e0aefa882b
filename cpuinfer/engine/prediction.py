"""Follows an answer through the text that its client predicted, also after an edit."""

import sys
from collections.abc import Iterable, Sequence

_ANCHORS = (8, 4, 2)  # The lengths of an answer's ending that are looked for in the prediction.
_WINDOW = 32768  # Tokens that a search looks ahead and back, which bounds its time.


def as_characters(tokens: Iterable[int]) -> str:
    """Spell tokens with a character each, so that a search runs in C and needs no index."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class Prediction:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self.characters = as_characters(tokens)


class PredictionCursor:
    """One answer's place in a prediction. It depends on the answer's tokens alone."""

    def __init__(self, prediction: Prediction) -> None:
        self.prediction = prediction
        self.place = 0  # Of the token that is expected next; while it is lost, where it left.
        self.run = _ANCHORS[0]  # Tokens in a row that came true; 0 while it is lost.
        self._ending = ""

    def ahead(self, count: int) -> Sequence[int]:
        return self.prediction.tokens[self.place : self.place + count] if self.run else ()

    def advance(self, token: int) -> range:
        """Take the answer's next token, and return the places of those that have come true."""
        text = self.prediction.characters
        self._ending = self._ending[1 - _ANCHORS[0] :] + as_characters([token])
        if self.run and text.startswith(self._ending[-1], self.place):
            self.place += 1
            self.run += 1
            return range(self.place - 1, self.place)
        self.run = 0
        for length in _ANCHORS:
            anchor = self._ending[-length:]
            found = text.find(anchor, self.place, self.place + _WINDOW)
            if found < 0:
                found = text.rfind(anchor, max(0, self.place - _WINDOW), self.place + length)
            if found >= 0 and len(anchor) == length:
                self.place, self.run = found + length, length
                break
        return range(self.place - self.run, self.place)
