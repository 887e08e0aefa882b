"""JSON as it is received and sent."""

import codecs
from typing import Any

import numpy as np
import pydantic_core

from cpuinfer.errors import RequestError
from cpuinfer.server import limits

Json = dict[str, Any]


def to_json(value: Any) -> bytes:
    """An iterator becomes an array. Built item by item, a large one lets other threads run."""
    # ASCII only: some clients also split a stream's lines at U+0085 and U+2028.
    return pydantic_core.to_json(value, ensure_ascii=True, inf_nan_mode="null")


def event(value: Any, name: str | None = None) -> bytes:
    """One server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + to_json(value) + b"\n\n"


def parse_object(data: bytes, what: str = "body") -> Json:
    """Strict JSON: no NaN, no lone surrogates, and bounded nesting and size."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if _is_crowded(data):
        raise RequestError(
            f"The {what} may have at most {limits.JSON_VALUES} JSON values, "
            f"{limits.JSON_KEYS} keys, and {limits.JSON_CONTAINERS} arrays and objects."
        )
    try:
        value = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise RequestError(f"The {what} {_fault(data, str(error))}.") from None
    if not isinstance(value, dict):
        raise RequestError(f"The {what} must be a JSON object.")
    return value


def _is_crowded(data: bytes) -> bool:
    """Counts without parsing, since a parsed value can take thirty times its bytes."""

    def too_many(text: bytes) -> bool:
        return (
            text.count(b"[") + text.count(b"{") > limits.JSON_CONTAINERS
            or text.count(b",") >= limits.JSON_VALUES
            or text.count(b":") > limits.JSON_KEYS
        )

    if len(data) <= limits.JSON_CONTAINERS or not too_many(data):
        return False
    letters = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quoted = np.logical_xor.accumulate(letters == ord('"'))
    return too_many(np.where(quoted, 0, letters).tobytes())


def _fault(data: bytes, reported: str) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "is UTF-16; send it as UTF-8"
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return f"is not valid UTF-8, at byte {error.start}"
    if "hex escape" in reported:
        return f"holds a lone surrogate ({reported})"
    if "recursion limit" in reported:
        return f"is nested more than {limits.JSON_DEPTH} levels deep"
    return f"is not valid JSON: {reported}"
