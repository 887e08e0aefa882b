"""Sends a streamed reply, and keeps it alive while the model has nothing to say."""

import asyncio
import logging
import time
from functools import partial

from starlette.types import Send

from cpuinfer.errors import CpuinferError
from cpuinfer.generation.client import Stream
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.workers import Workers

KEEP_ALIVE_SECONDS = 10.0  # Node's clients give up after 300 s of silence, and nginx after 60.


async def stream_reply(
    writer: Writer, stream: Stream, workers: Workers, send: Send
) -> Exception | None:
    """Send status 200, and what `writer` makes of the stream. Return the error that ended it."""
    writing = asyncio.Lock()  # A keep-alive must not use the writer while a worker thread does.
    written_at = time.monotonic()

    async def write(body: bytes, more: bool = True) -> None:
        nonlocal written_at
        if body or not more:
            await send({"type": "http.response.body", "body": body, "more_body": more})
            written_at = time.monotonic()

    async def keep_alive() -> None:
        while True:
            seconds = min(KEEP_ALIVE_SECONDS, writer.keep_alive_seconds)
            await asyncio.sleep(written_at + seconds - time.monotonic())
            async with writing:
                if time.monotonic() - written_at >= seconds:
                    await write(writer.keep_alive())

    charset = "; charset=utf-8" if writer.stream_type.startswith("text/") else ""
    headers = [
        (b"content-type", (writer.stream_type + charset).encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # Or nginx would hold the stream back.
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    failure = None
    pinging = asyncio.create_task(keep_alive())
    try:
        await write(writer.opening())
        async for deltas in stream:
            async with writing:
                await write(
                    await workers.run(writer.size(deltas), partial(writer.write_all, deltas))
                )
        ending = writer.ending(None)
    except Exception as error:  # The status has gone out, so the stream must tell.
        if not isinstance(error, CpuinferError):
            logging.getLogger(__name__).exception("A stream failed")
        failure = error
        ending = writer.ending(error)
    finally:
        pinging.cancel()
    await write(ending, more=False)
    return failure
