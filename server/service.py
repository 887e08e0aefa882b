"""Starts the server's two threads. The main one runs the engine, since only it may call MPI."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from queue import SimpleQueue
from typing import TYPE_CHECKING, Self

from cpuinfer.errors import ENGINE_STOPPED
from cpuinfer.server.config import ServerConfig
from cpuinfer.server.listener import listen
from cpuinfer.server.workers import THREAD_PREFIX
from cpuinfer.terminal import notice

if TYPE_CHECKING:
    from cpuinfer.loading.registry import ModelRegistry

# How long the engine waits for the GIL behind a busy thread. It is longer than the engine's work
# between two steps, so that the HTTP thread does not cut in there.
SWITCH_SECONDS = 0.001
YOUNG_OBJECTS = 20000  # Between collections; parsing one large body makes far more.
EXIT_SECONDS = 3  # For a worker thread that is still busy when all else has ended.
# Imported while the model loads. None of them imports NumPy, which the main thread is importing.
SLOW_IMPORTS = ("fastapi", "uvicorn", "uvloop", "prometheus_client")


class Service:
    """Owns the listening socket and the HTTP thread.

    Enter it before the model loads. A busy port is then known at once, and the HTTP thread does
    not inherit the one core that the engine's thread is pinned to.
    """

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run_http, name="http", daemon=True)

    def __enter__(self) -> Self:
        self._listener = listen(self._config)
        sys.setswitchinterval(SWITCH_SECONDS)
        self._thread.start()
        return self

    def __exit__(self, fault: object, *_: object) -> None:
        self._work.put(lambda: None)
        self._thread.join(10)
        self._listener.socket.close()
        if any(thread.name.startswith(THREAD_PREFIX) for thread in threading.enumerate()):
            deadline = threading.Timer(EXIT_SECONDS, os._exit, (int(fault is not None),))
            deadline.daemon = True
            deadline.start()

    def _run_http(self) -> None:
        for name in SLOW_IMPORTS:
            import_module(name)
        self._work.get()()

    def run(self, models: "ModelRegistry") -> None:
        """Serve until a signal has drained the server. A fault on either thread is raised."""
        from cpuinfer.server.lifecycle import HttpServer

        http = HttpServer(self._config, self._listener, models)
        models.world.on_failure(http.fail)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: http.drain())
        gc.set_threshold(YOUNG_OBJECTS)
        gc.freeze()  # A full collection would walk all of Numba's objects between two tokens.
        if not self._config.keys() and (warning := self._listener.exposure()):
            notice(warning)
        models.world.move_aside(self._thread)
        self._work.put(http.serve)
        notice(f"Serving {self._config.model_names()[0]} at {self._listener.url}")
        try:
            http.engine_loop.run(models.world)
        finally:
            http.fail(ENGINE_STOPPED)
        if http.crash is not None:
            raise http.crash
