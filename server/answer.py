"""Runs a job for as long as its client stays, and sends the reply."""

import asyncio
import logging

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cpuinfer.server.dispatch import Dispatcher
from cpuinfer.server.errors import HttpError, error_response
from cpuinfer.server.reply import Reply
from cpuinfer.server.workers import Workers


class Answer(Response):
    def __init__(self, reply: Reply, dispatcher: Dispatcher, workers: Workers) -> None:
        super().__init__()
        self._reply = reply
        self._dispatcher = dispatcher
        self._workers = workers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._reply.job
        self._dispatcher.submit(job)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if job.streamed:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._dispatcher.end(job)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.end(self._reply.job, HttpError(400, "The client hung up."))

    async def _whole(self) -> Response:
        reply = self._reply
        news, _ = await reply.job.take()
        if reply.job.error is not None:
            return error_response(reply.job.error)
        body = await self._workers.run(reply.size(news), reply.whole, news)
        return Response(body, media_type="application/json")

    async def _stream(self, send: Send) -> None:
        reply = self._reply
        headers = [
            (b"content-type", reply.stream_type),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # Or nginx would hold the stream back.
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = False
        while not last:
            news, last = await reply.job.take()
            try:
                body = await self._workers.run(reply.size(news), reply.part, news)
                if last:
                    body += reply.ending(reply.job.error)
            except Exception as error:  # A bug. The status has gone out, so the stream must tell.
                logging.getLogger(__name__).exception("A stream failed")
                body, last = reply.ending(error), True
            await send({"type": "http.response.body", "body": body, "more_body": not last})
