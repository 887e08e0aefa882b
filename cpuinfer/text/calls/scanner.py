"""A scanner for text that is still arriving.

A step is a generator that yields while it needs more text.
"""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable
from typing import TypeVar

from cpuinfer.text.calls.formats import Word, words

T = TypeVar("T")
ScanStep = Generator[None, None, T]
Sink = Callable[[str], None]


class Scanner:
    """A cursor over streamed text. No step can tell how the text was cut into chunks."""

    def __init__(self) -> None:
        self._waiting: deque[str] = deque()
        self._ended = self._cut = False
        self._taken: list[str] = []
        self.cut_off = False  # A step has looked past the end of a text that was cut short.

    def add(self, text: str, final: bool, cut: bool) -> None:
        self._waiting.extend(text)
        self._ended, self._cut = final, cut

    @property
    def untaken(self) -> int:
        return len(self._waiting)

    def peek(self, ahead: int = 0) -> ScanStep[str]:
        """Return a coming character, or an empty string past the end."""
        while len(self._waiting) <= ahead:
            if self._ended:
                self.cut_off = self._cut
                return ""
            yield
        return self._waiting[ahead]

    def take(self) -> str:
        """Consume the character that `peek` has just seen."""
        self._taken.append(self._waiting.popleft())
        return self._taken[-1]

    def release(self) -> str:
        """Return and forget all that was taken since the last release."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def mark(self) -> int:
        return len(self._taken)

    def rewind(self, mark: int) -> None:
        """Put back what was taken since `mark`."""
        self._waiting.extendleft(reversed(self._taken[mark:]))
        del self._taken[mark:]

    def since(self, mark: int) -> str:
        """Return what was taken since `mark`."""
        return "".join(self._taken[mark:])

    def ahead(self, step: ScanStep[T]) -> ScanStep[T]:
        """Return the result of a step, and put back what it took."""
        start = self.mark()
        result = yield from step
        self.rewind(start)
        return result

    def sees(self, word: str) -> ScanStep[bool]:
        """Return whether `word` comes next and is not empty."""
        for ahead, char in enumerate(word):
            if (yield from self.peek(ahead)) != char:
                return False
        return bool(word)

    def skip(self, word: str) -> ScanStep[bool]:
        seen = yield from self.sees(word)
        if seen:
            for _ in word:
                self.take()
        return seen

    def skip_any(self, choices: Iterable[str]) -> ScanStep[bool]:
        for word in choices:
            if (yield from self.skip(word)):
                return True
        return False

    def take_while(self, belongs: Callable[[str], bool]) -> ScanStep[str]:
        chars = []
        while (char := (yield from self.peek())) and belongs(char):
            chars.append(self.take())
        return "".join(chars)

    def spaces(self) -> ScanStep[str]:
        return self.take_while(str.isspace)

    def symbol(self, word: str) -> ScanStep[bool]:
        """Take any whitespace, and then `word` if it comes next."""
        yield from self.spaces()
        return (yield from self.skip(word))

    def pattern(self, pattern: str, names: Collection[str] = ()) -> ScanStep[str | None]:
        """Take a `CallFormat`'s pattern or nothing. Return its KEY, or its NAME among `names`."""
        start = self.mark()
        found = ""
        for word in words(pattern):
            before = self.mark()
            filled = yield from self._word(word, names)
            if filled is None and not word.optional:
                self.rewind(start)
                return None
            if filled is None:
                self.rewind(before)
            elif word.hole != "ID":
                found += filled
        return found

    def _word(self, word: Word, names: Collection[str]) -> ScanStep[str | None]:
        yield from self.spaces()
        if word.before and not (yield from self.skip(word.before)):
            return None
        start = self.mark()
        filled = ""
        if word.hole == "NAME":
            name = yield from self.take_while(in_name)
            filled = max(filter(name.startswith, names), key=len, default="")
            self.rewind(start + len(filled))
        elif word.hole == "KEY":
            filled = yield from self.take_while(lambda char: char not in (word.after[0], "\n"))
        elif word.hole:
            filled = yield from self.take_while(str.isalnum)
        if (word.hole and not filled) or (word.after and not (yield from self.skip(word.after))):
            return None
        return filled


def in_name(char: str) -> bool:
    """Return whether a tool's name may have this character."""
    return char.isalnum() or char in "_.:/-"


def discard(text: str) -> None:
    """The sink for text that nobody wants."""
