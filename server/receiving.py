"""Receives what a client sends: a request's body, and then its hang-up."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from cpuinfer.errors import ErrorKind, RequestError


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Read the body, whatever its Content-Type says, and refuse it as soon as it is too large."""

    def check(size: int) -> None:
        if size > max_bytes:
            message = f"The body is larger than {max_bytes} bytes (--max-body-bytes)."
            raise RequestError(message, kind=ErrorKind.TOO_LARGE)

    check(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            check(len(data))
    except ClientDisconnect:
        raise RequestError("The connection closed before the body ended.") from None
    return bytes(data)


async def cancel_on_disconnect(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work` until it ends or the client hangs up. The body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task = asyncio.create_task(work)
    watcher = asyncio.create_task(watch())
    try:
        await task
    except asyncio.CancelledError:
        if not watcher.done():
            raise
    finally:
        watcher.cancel()
