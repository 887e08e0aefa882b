"""Handles one request: parses its body, calls its route, runs the engine and sends the reply."""

import asyncio
import threading
import time
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cpuinfer.generation.client import EngineClient
from cpuinfer.server.apis.body import RequestBody
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.errors import for_client
from cpuinfer.server.apis.route import EncoderReply, Route
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.guards import identity_of
from cpuinfer.server.log import log_refusal
from cpuinfer.server.metrics import Metrics, RequestTimer
from cpuinfer.server.receiving import cancel_on_disconnect, read_body
from cpuinfer.server.streaming import stream_reply
from cpuinfer.server.wire import parse_object, to_json
from cpuinfer.server.workers import Workers


class RequestHandler:
    """Serves any route. An error that comes before the reply has begun is raised."""

    def __init__(
        self, context: Context, client: EngineClient, metrics: Metrics, max_body_bytes: int
    ) -> None:
        self._context = context
        self._client = client
        self._metrics = metrics
        self._max_body_bytes = max_body_bytes
        self._workers = Workers()

    def close(self) -> None:
        self._workers.close()

    async def serve(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        arrived_at = time.monotonic()
        path_params = scope["path_params"]
        gone = threading.Event()
        context = replace(self._context, identity=identity_of(scope), gone=gone)
        if route.body is None:
            reply = route.handler(context, **path_params)
            if asyncio.iscoroutine(reply):
                reply = await reply
            await _response(reply)(scope, receive, send)
            return
        if route.stream_type:  # It generates, so a full queue need not wait for the body.
            self._client.check_room()
        data = await read_body(Request(scope, receive), self._max_body_bytes)

        def call_route(body: RequestBody) -> Writer | EncoderReply | Response:
            result = route.handler(context.for_request(body), body, **path_params)
            return result if isinstance(result, Writer | EncoderReply) else _response(result)

        async def answer(body_type: type[RequestBody]) -> None:
            run = self._workers.run
            body = await run(len(data), lambda: body_type.checked(parse_object(data)))
            slow = body.is_slow or context.takes_images
            result = await run(len(data), lambda: call_route(body), slow=slow)
            if isinstance(result, Writer):
                await self._generate(result, arrived_at, scope, receive, send)
                return
            if isinstance(result, EncoderReply):
                result = await self._encode(result)
            await result(scope, receive, send)

        try:
            await cancel_on_disconnect(receive, answer(route.body))
        finally:
            gone.set()

    async def _generate(
        self, writer: Writer, arrived_at: float, scope: Scope, receive: Receive, send: Send
    ) -> None:
        timer = RequestTimer(self._metrics, writer.generation, arrived_at)
        stream = self._client.submit(writer.generation, timer.observe)
        try:
            if writer.streamed:
                if failure := await stream_reply(writer, stream, self._workers, send):
                    log_refusal(scope, for_client(failure), fields=())
                return
            async for deltas in stream:
                writer.collect(deltas)
        finally:
            self._client.end(stream)
            timer.stop(stream.error)
        reply = await self._workers.run(writer.size(), lambda: _response(writer.whole()))
        await reply(scope, receive, send)

    async def _encode(self, reply: EncoderReply) -> Response:
        encoding = self._client.submit_encoding(reply.encoder, reply.inputs)
        rows = await asyncio.wrap_future(encoding.done)  # Cancelling this task stops the work.
        return await self._workers.run(rows.nbytes, lambda: _response(reply.write(rows)))


def _response(result: Any) -> Response:
    if isinstance(result, Response):
        return result
    return Response(to_json(result), media_type="application/json")
