"""Reading a request's body, whatever its Content-Type says."""

import codecs
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from cpuinfer.errors import RequestError
from cpuinfer.server import limits
from cpuinfer.server.errors import HttpError


async def read_body(request: Request, limit: int) -> bytes:
    def check(size: int) -> None:
        if size > limit:
            raise HttpError(413, f"The body is larger than {limit} bytes (--max-body-bytes).")

    check(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            check(len(data))
    except ClientDisconnect:
        raise RequestError("The connection closed before the body ended.") from None
    return bytes(data)


def parse_object(data: bytes) -> dict[str, Any]:
    """Strict JSON: no NaN, no lone surrogates, and bounded nesting."""
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise RequestError(f"The body {_fault(data, str(error))}.") from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.")
    return value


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
