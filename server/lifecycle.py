"""Runs uvicorn on the HTTP thread, and shuts it down on a signal or a failure."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import uvicorn
import uvloop

from cpuinfer.engine.request import Stats
from cpuinfer.generation.client import AsyncClient
from cpuinfer.loading.registry import ModelRegistry
from cpuinfer.server.apis.context import Context
from cpuinfer.server.app import App
from cpuinfer.server.config import ServerConfig
from cpuinfer.server.connection import Connection
from cpuinfer.server.listener import BACKLOG, Listener
from cpuinfer.server.metrics import Metrics, log_activity
from cpuinfer.terminal import notice

FLUSH_SECONDS = 1.0  # For the last errors to reach the clients, before their connections are cut.
ECHO_SECONDS = 1.0  # A launcher may repeat the signal that the terminal has just sent.
# Longer than clients and proxies keep idle connections, so that they never use one as it closes.
IDLE_SECONDS = 75


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the warning for declining HTTP/2, which Java's client offers with every request."""
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))


class HttpServer:
    """The uvicorn server, with its application and its client of the engine.

    `serve` runs on the HTTP thread, and stops the engine's loop once it has drained or crashed.
    `drain` and `fail` may be called from any thread, and `drain` from a signal handler too.
    """

    def __init__(self, config: ServerConfig, listener: Listener, models: ModelRegistry) -> None:
        tls = listener.tls
        self._config = config
        self._listener = listener
        self._event_loop = uvloop.new_event_loop()
        stats = models.generator.engine.stats() if models.generator else Stats(pages_total=1)
        self._metrics = Metrics(config.model_names()[0], models.main.runner.context_length, stats)
        self._context = Context.open(config, models)
        capacity = self._context.max_sequences + config.max_queued_seqs
        self._client = AsyncClient(
            models, capacity, self._event_loop, self._metrics.record, self._crashed
        )
        self.engine_loop = self._client.loop
        self._app = App(
            config, self._context, self._client, self._metrics, on_loopback=listener.on_loopback
        )
        self._server = uvicorn.Server(
            uvicorn.Config(
                self._app,
                interface="asgi3",
                http=Connection.with_timeout(config.client_timeout),
                ws="none",
                lifespan="off",
                log_config=None,
                log_level=logging.WARNING,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=IDLE_SECONDS,
                ssl_context_factory=None if tls is None else lambda *_: tls,
            )
        )
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
        self._draining_since = math.inf
        self._job_failed = False
        self._cut_short = asyncio.Event()
        self._ended = threading.Event()
        self.crash: BaseException | None = None  # The bug that ended the HTTP thread.

    def serve(self) -> None:
        try:
            self._event_loop.run_until_complete(self._serve())
        except BaseException as error:
            self.crash = error
        finally:
            if not self._job_failed:  # Or the main thread would race to exit with status 0.
                self.engine_loop.stop()
            self._app.close()
            self._context.close()
            self._ended.set()

    def drain(self) -> None:
        """Admit nothing more, and end once the accepted requests have. A second call ends them."""
        self._post(self._drain)

    def fail(self, reason: str) -> None:
        """Give every client an error before the job is ended, and wait for it to be sent."""
        self._job_failed = True
        self._post(self._end_all, reason)
        self._ended.wait(2 * FLUSH_SECONDS)

    def _post(self, call: Callable[..., None], *args: Any) -> None:
        if not self._ended.is_set():
            self._event_loop.call_soon_threadsafe(call, *args)

    def _crashed(self, error: BaseException) -> None:
        self.crash = self.crash or error
        self._end_all("The server failed; its log has the traceback.")

    def _drain(self) -> None:
        now = time.monotonic()
        seconds = self._config.shutdown_timeout
        reason = "The server shut down before this request finished."
        if not self._server.should_exit:
            self._draining_since = now
            self._client.refuse_new("The server is shutting down.")
            self._server.should_exit = True
            self._event_loop.call_later(seconds, self._end_all, reason)
            notice(f"Shutting down: requests get {seconds:g} s to finish, or until another signal.")
        elif now - self._draining_since > ECHO_SECONDS:
            self._end_all(reason)

    def _end_all(self, reason: str) -> None:
        self._server.should_exit = True
        self._cut_short.set()
        self._client.end_all(reason)

    async def _serve(self) -> None:
        serving = asyncio.create_task(self._server.serve([self._listener.socket]))
        others: list[asyncio.Task[Any]] = [asyncio.create_task(self._cut_short.wait())]
        if not self._config.disable_log_stats:
            others.append(asyncio.create_task(log_activity(self._metrics)))
        done, _ = await asyncio.wait([serving, *others], return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            if error := task.exception():
                self._crashed(error)
        state = self._server.server_state
        if state.tasks:
            await asyncio.wait([serving, *state.tasks], timeout=FLUSH_SECONDS)
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.wait([serving], timeout=FLUSH_SECONDS)
        for task in (serving, *others):
            task.cancel()
        await asyncio.wait([serving, *others])
