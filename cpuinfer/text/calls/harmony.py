"""The reader of message headers in Harmony, gpt-oss's format."""

from typing import NamedTuple

from cpuinfer.text.calls.scanner import Scanner, ScanStep, in_name

NAMESPACE = "functions."  # Of a request's tools. Other recipients are built into the model.
_CHANNELS = ("analysis", "commentary", "final")
_MAX_OTHER_WORDS = 3  # Such as `json` and `code`. With more, they are the message's text.


class Header(NamedTuple):
    channel: str
    recipient: str


def read_header(source: Scanner) -> ScanStep[Header | None]:
    """Take a header up to `<|message|>`, with its parts in any order, or take nothing.

    A header that lacks `<|message|>` ends with its last part.
    """
    start = end = source.mark()
    channel = recipient = ""
    other_words = 0
    while other_words <= _MAX_OTHER_WORDS:
        is_first = source.mark() == start
        if not is_first:
            yield from source.spaces()
            if (yield from source.skip("<|message|>")) or (
                recipient and (yield from source.sees("{"))
            ):
                end = source.mark()
                break
        if (yield from source.skip("<|channel|>")):
            yield from source.spaces()
            before = source.mark()
            yield from source.skip_any(_CHANNELS)
            channel = source.since(before)
        elif (yield from source.skip("to=")):
            name = yield from source.take_while(in_name)
            if name == NAMESPACE:
                yield from source.spaces()
                name += yield from source.take_while(in_name)
            recipient = recipient if name == "assistant" else name
        elif (yield from source.skip("<|start|>")):
            yield from source.skip("assistant")
        elif not (yield from source.skip("<|constrain|>")):
            if is_first or not (yield from source.take_while(_in_word)):
                break
            other_words += 1
            continue
        end = source.mark()
    source.rewind(end)
    if "<|" not in source.since(start):  # It is text that has `to=` in it.
        source.rewind(start)
        return None
    return Header(channel, recipient)


def _in_word(char: str) -> bool:
    return not char.isspace() and char not in "<{"
