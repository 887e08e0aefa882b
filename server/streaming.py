"""Sends a streamed reply."""

import logging
from functools import partial

from starlette.types import Send

from cpuinfer.errors import CpuinferError
from cpuinfer.generation.client import Stream
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.workers import Workers


async def stream_reply(writer: Writer, stream: Stream, workers: Workers, send: Send) -> None:
    """Send status 200, and then what `writer` makes of the stream's deltas, or of its error."""

    async def write(body: bytes, more: bool = True) -> None:
        if body or not more:
            await send({"type": "http.response.body", "body": body, "more_body": more})

    charset = "; charset=utf-8" if writer.stream_type.startswith("text/") else ""
    headers = [
        (b"content-type", (writer.stream_type + charset).encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # Or nginx would hold the stream back.
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        await write(writer.opening())
        async for deltas in stream:
            await write(await workers.run(writer.size(deltas), partial(writer.part, deltas)))
        ending = writer.ending(None)
    except Exception as error:  # The status has gone out, so the stream must tell.
        if not isinstance(error, CpuinferError):
            logging.getLogger(__name__).exception("A stream failed")
        ending = writer.ending(error)
    await write(ending, more=False)
