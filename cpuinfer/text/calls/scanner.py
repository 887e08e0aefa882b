"""Reading text that is still arriving. A step is a generator that yields while it needs more."""

from collections import deque
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]


class Scanner:
    """Each character is taken once, and no step can tell how the text was cut into pieces."""

    def __init__(self) -> None:
        self._waiting: deque[str] = deque()
        self._ended = False
        self._taken: list[str] = []

    def add(self, text: str, final: bool) -> None:
        self._waiting.extend(text)
        self._ended = final

    def peek(self, ahead: int = 0) -> Step[str]:
        """A coming character; empty past the end."""
        while len(self._waiting) <= ahead:
            if self._ended:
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

    def skip(self, word: str) -> Step[bool]:
        """Take `word` if it comes next and is not empty."""
        for ahead, letter in enumerate(word):
            if (yield from self.peek(ahead)) != letter:
                return False
        for _ in word:
            self.take()
        return bool(word)

    def run(self, belongs: Callable[[str], bool]) -> Step[str]:
        letters = []
        while (letter := (yield from self.peek())) and belongs(letter):
            letters.append(self.take())
        return "".join(letters)

    def spaces(self) -> Step[str]:
        return self.run(str.isspace)

    def symbol(self, word: str) -> Step[bool]:
        """Like `skip`, after any whitespace."""
        yield from self.spaces()
        return (yield from self.skip(word))

    def json_value(self, sink: Callable[[str], None]) -> Step[bool]:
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
