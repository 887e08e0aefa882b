"""Parses and serialises JSON, within the limits of a request."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic_core

from cpuinfer.errors import RequestError
from cpuinfer.server import limits

Json = dict[str, Any]


def to_json(value: Any) -> bytes:
    """Serialise a value. An iterator becomes an array, between whose items other threads run."""
    # ASCII only: some clients also split a stream's lines at U+0085 and U+2028.
    return pydantic_core.to_json(value, ensure_ascii=True, inf_nan_mode="null")


def event(value: Any, name: str | None = None) -> bytes:
    """One server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + to_json(value) + b"\n\n"


def parse_object(data: bytes, what: str = "body") -> Json:
    """Parse strict JSON in UTF-8: no NaN, no lone surrogates, and bounded nesting and size."""
    _check_size([data], what)
    try:
        text = data.decode("utf-8-sig")
        value = pydantic_core.from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise RequestError(f"The {what} {_fault(error)}.") from None
    if not isinstance(value, dict):
        raise RequestError(f"The {what} must be a JSON object.")
    return value


def check_embedded_json(texts: Sequence[str], what: str, param: str) -> None:
    """Hold the JSON in some strings of a request, together, to the limits of a body."""
    documents = [text.encode() for text in texts]
    _check_size(documents, what, param)
    for document in documents:
        if _containers(document) > limits.JSON_DEPTH and _depth(document) > limits.JSON_DEPTH:
            message = f"The {what} may be nested at most {limits.JSON_DEPTH} levels deep."
            raise RequestError(message, param)


def _check_size(documents: Sequence[bytes], what: str, param: str | None = None) -> None:
    """Refuse too many values without parsing, since one can take thirty times its bytes."""

    def too_many(text: bytes) -> bool:
        return len(text) > limits.JSON_CONTAINERS and (
            _containers(text) > limits.JSON_CONTAINERS
            or text.count(b",") >= limits.JSON_VALUES
            or text.count(b":") > limits.JSON_KEYS
        )

    if too_many(b"".join(documents)) and too_many(b"".join(map(_outside_strings, documents))):
        raise RequestError(
            f"The {what} may have at most {limits.JSON_VALUES} JSON values, "
            f"{limits.JSON_KEYS} keys, and {limits.JSON_CONTAINERS} arrays and objects.",
            param,
        )


def _containers(document: bytes) -> int:
    return document.count(b"[") + document.count(b"{")


def _outside_strings(document: bytes) -> bytes:
    """The document with zeros in place of its strings."""
    chars = np.frombuffer(document.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quoted = np.logical_xor.accumulate(chars == ord('"'))
    return np.where(quoted, 0, chars).tobytes()


def _depth(document: bytes) -> int:
    """The deepest nesting of a document that has passed `_check_size`."""
    chars = np.frombuffer(_outside_strings(document), np.uint8)
    opens = (chars == ord("[")) | (chars == ord("{"))
    closes = (chars == ord("]")) | (chars == ord("}"))
    # Only in text that is no JSON could there be more brackets than these.
    brackets = opens[opens | closes][: 2 * limits.JSON_CONTAINERS]
    return int(np.where(brackets, 1, -1).cumsum().max(initial=0))


def _fault(error: ValueError) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"is not valid UTF-8, at byte {error.start}; send it as UTF-8"
    if "hex escape" in str(error):
        return f"holds a lone surrogate ({error})"
    if "recursion limit" in str(error):
        return f"is nested more than {limits.JSON_DEPTH} levels deep"
    return f"is not valid JSON: {error}"
