"""Reading text that is still arriving. A step is a generator that yields while it needs more."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable
from typing import TypeVar

from cpuinfer.text.calls.formats import Word, words

T = TypeVar("T")
ScanStep = Generator[None, None, T]
Sink = Callable[[str], None]


class Scanner:
    """No step can tell how the text was cut into pieces."""

    def __init__(self) -> None:
        self._waiting: deque[str] = deque()
        self._ended = self._cut = False
        self._taken: list[str] = []
        self.cut_off = False  # A step has looked past the end of a text that was cut short.

    def add(self, text: str, final: bool, cut: bool) -> None:
        self._waiting.extend(text)
        self._ended, self._cut = final, cut

    def peek(self, ahead: int = 0) -> ScanStep[str]:
        """A coming character; empty past the end."""
        while len(self._waiting) <= ahead:
            if self._ended:
                self.cut_off = self._cut
                return ""
            yield
        return self._waiting[ahead]

    def take(self) -> str:
        """The character that `peek` has just seen."""
        self._taken.append(self._waiting.popleft())
        return self._taken[-1]

    def release(self) -> str:
        """All that was taken since the last release."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def mark(self) -> int:
        return len(self._taken)

    def rewind(self, mark: int) -> None:
        """Put back what was taken since `mark`."""
        self._waiting.extendleft(reversed(self._taken[mark:]))
        del self._taken[mark:]

    def sees(self, word: str) -> ScanStep[bool]:
        """Whether `word` comes next and is not empty."""
        for ahead, letter in enumerate(word):
            if (yield from self.peek(ahead)) != letter:
                return False
        return bool(word)

    def skip(self, word: str) -> ScanStep[bool]:
        seen = yield from self.sees(word)
        for _ in word if seen else ():
            self.take()
        return seen

    def skip_any(self, choices: Iterable[str]) -> ScanStep[bool]:
        for word in choices:
            if (yield from self.skip(word)):
                return True
        return False

    def run(self, belongs: Callable[[str], bool]) -> ScanStep[str]:
        letters = []
        while (letter := (yield from self.peek())) and belongs(letter):
            letters.append(self.take())
        return "".join(letters)

    def spaces(self) -> ScanStep[str]:
        return self.run(str.isspace)

    def symbol(self, word: str) -> ScanStep[bool]:
        """Like `skip`, after any whitespace."""
        yield from self.spaces()
        return (yield from self.skip(word))

    def pattern(self, pattern: str, names: Collection[str] = ()) -> ScanStep[str | None]:
        """Take a `CallFormat`'s pattern, or nothing. Gives its KEY, or its NAME among `names`."""
        start, found = self.mark(), ""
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
        filled, start = "", self.mark()
        if word.hole == "NAME":
            run = yield from self.run(lambda letter: letter.isalnum() or letter in "_.:/-")
            filled = max(filter(run.startswith, names), key=len, default="")
            self.rewind(start + len(filled))
        elif word.hole == "KEY":
            filled = yield from self.run(lambda letter: letter not in (word.after[0], "\n"))
        elif word.hole:
            filled = yield from self.run(str.isalnum)
        if (word.hole and not filled) or (word.after and not (yield from self.skip(word.after))):
            return None
        return filled

    def json_value(self, sink: Sink) -> ScanStep[bool]:
        """Pass on one value by its quotes and brackets, unchecked; false if it is cut off."""
        yield from self.spaces()
        if (yield from self.peek()) not in ('"', "{", "["):
            word = yield from self.run(lambda letter: letter.isalnum() or letter in "+-.")
            sink(word)
            return bool(word)
        depth, quoted, escaped = 0, False, False
        # Outside a string, `<` can only begin the tag that closes a malformed call.
        while (letter := (yield from self.peek())) and (quoted or letter != "<"):
            sink(self.take())
            if escaped:
                escaped = False
            elif letter == '"':
                quoted = not quoted
            elif quoted:
                escaped = letter == "\\"
            else:
                depth += (letter in "{[") - (letter in "}]")
            if not depth and not quoted:
                return True
        return False
