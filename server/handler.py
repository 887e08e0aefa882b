"""One request, from its body to the last byte of its reply, for as long as its client stays."""

import asyncio
import ctypes
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cpuinfer.errors import CpuinferError, ErrorKind, RequestError
from cpuinfer.generation.client import EngineClient, Stream
from cpuinfer.server.apis.body import RequestBody
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.route import EncoderReply, Route
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.guards import caller_of
from cpuinfer.server.metrics import Metrics, Stopwatch
from cpuinfer.server.service import WORKER
from cpuinfer.server.wire import parse_object, to_json

T = TypeVar("T")

_SMALL_BYTES = 2**13  # Less is done sooner than it is handed over.
_LARGE_BYTES = 2**18
_HUGE_BYTES = 2**20
# glibc keeps what each thread has freed, unless asked.
_release_memory = getattr(ctypes.CDLL(None), "malloc_trim", int)


class Workers:
    """Threads for work that would stall the event loop. A slow kind of work delays no other."""

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(2, f"{WORKER} text")
        self._grammars = ThreadPoolExecutor(8, f"{WORKER} grammar")
        self._huge = ThreadPoolExecutor(1, f"{WORKER} huge")  # One, to bound their memory.

    async def run(self, size: int, work: Callable[..., T], *args: Any, grammar: bool = False) -> T:
        """Do `work` on about `size` bytes. A `grammar`'s cost does not follow from its size."""
        if size < _SMALL_BYTES and not grammar:
            return work(*args)
        pool = self._huge if size >= _HUGE_BYTES else self._grammars if grammar else self._ordinary

        def job() -> T:
            try:
                return work(*args)
            finally:
                if size >= _LARGE_BYTES:
                    _release_memory(0)

        return await asyncio.get_running_loop().run_in_executor(pool, job)

    def close(self) -> None:
        for pool in (self._ordinary, self._grammars, self._huge):
            pool.shutdown(wait=False, cancel_futures=True)


class RequestHandler:
    """Serves any route. A refusal before the reply has begun is raised."""

    def __init__(
        self, context: Context, client: EngineClient, metrics: Metrics, body_bytes: int
    ) -> None:
        self._context = context
        self._client = client
        self._metrics = metrics
        self._body_bytes = body_bytes
        self._workers = Workers()

    def close(self) -> None:
        self._workers.close()

    async def serve(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        arrived_at, path = time.monotonic(), scope["path_params"]
        context = replace(self._context, caller=caller_of(scope))
        if route.body is None:
            await _response(route.handler(context, **path))(scope, receive, send)
            return
        if route.stream_type:  # It generates, so a full queue need not wait for the body.
            self._client.check_room()
        data = await self._read(Request(scope, receive))
        gone = threading.Event()

        def handle(body: RequestBody) -> Writer | EncoderReply | Response:
            context.check_model(body)
            result = route.handler(replace(context, gone=gone), body, **path)
            return result if isinstance(result, Writer | EncoderReply) else _response(result)

        async def answer(kind: type[RequestBody]) -> None:
            body = await self._workers.run(len(data), lambda: kind.checked(parse_object(data)))
            result = await self._workers.run(len(data), handle, body, grammar=body.has_grammar)
            if isinstance(result, Writer):
                await self._generate(result, arrived_at, scope, receive, send)
            elif isinstance(result, EncoderReply):
                await (await self._encode(result))(scope, receive, send)
            else:
                await result(scope, receive, send)

        try:
            await _until_hang_up(receive, answer(route.body))
        finally:
            gone.set()

    async def _read(self, request: Request) -> bytes:
        """The body, whatever its Content-Type says."""

        def check(size: int) -> None:
            if size > self._body_bytes:
                message = f"The body is larger than {self._body_bytes} bytes (--max-body-bytes)."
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

    async def _generate(
        self, writer: Writer, arrived_at: float, scope: Scope, receive: Receive, send: Send
    ) -> None:
        stopwatch = Stopwatch(self._metrics, writer.generation, arrived_at)
        stream = self._client.submit(writer.generation, stopwatch.observe)
        try:
            if writer.streamed:
                await self._stream(writer, stream, send)
                return
            async for deltas in stream:
                writer.collect(deltas)
        finally:
            self._client.end(stream)
            stopwatch.stop(stream.error)
        reply = await self._workers.run(writer.size(), lambda: _response(writer.whole()))
        await reply(scope, receive, send)

    async def _encode(self, reply: EncoderReply) -> Response:
        encoding = self._client.submit_encoding(reply.encoder, reply.inputs)
        rows = await asyncio.wrap_future(encoding.done)  # Cancelling this task stops the work.
        return await self._workers.run(rows.nbytes, lambda: _response(reply.write(rows)))

    async def _stream(self, writer: Writer, stream: Stream, send: Send) -> None:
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
                await write(await self._workers.run(writer.size(deltas), writer.part, deltas))
            ending = writer.ending(None)
        except Exception as error:  # The status has gone out, so the stream must tell.
            if not isinstance(error, CpuinferError):
                logging.getLogger(__name__).exception("A stream failed")
            ending = writer.ending(error)
        await write(ending, more=False)


def _response(result: Any) -> Response:
    if isinstance(result, Response):
        return result
    return Response(to_json(result), media_type="application/json")


async def _until_hang_up(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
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
