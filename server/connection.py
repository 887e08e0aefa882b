"""HTTP/1.1 connections that a silent or slow client cannot keep for ever."""

import asyncio
from typing import ClassVar

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

BYTES_PER_SECOND = 2**16  # The rate that a sender must keep up, once its timeout has passed.
READER_TIMEOUTS = 10  # Times the timeout, for a reader that takes no byte.
PROCESSING_SECONDS = 240.0  # Node's `fetch` waits 300 s for a status line.
_CHECKS = 4  # In each span of the timeout.


class Connection(H11Protocol):
    """uvicorn's h11 protocol, with timeouts on sending a request and on reading a reply.

    uvicorn itself only times the silence after a reply. Its other protocol, on httptools, drops
    the body of a request that offers HTTP/2.

    A `fetch` client that waits long for its status gets `102 Processing`, which restarts its timer
    and leaves the real status open. No other client does, since some, such as Python's
    `http.client`, would take it for the reply.
    """

    client_timeout: ClassVar[float]

    @classmethod
    def with_timeout(cls, seconds: float) -> type["Connection"]:
        return type(cls.__name__, (cls,), {"client_timeout": seconds})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._request_due: float | None = self.loop.time() + self.client_timeout
        self._processing: asyncio.TimerHandle | None = None
        self._unsent = 0
        self._stalled_checks = 0
        self._timer = self.loop.call_later(self.client_timeout / _CHECKS, self._check_progress)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self._processing:
            self._processing.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        due = self._request_due or self.loop.time() + self.client_timeout
        self._request_due = due + len(data) / BYTES_PER_SECOND
        super().data_received(data)

    def handle_events(self) -> None:
        earlier = self.cycle
        super().handle_events()
        if self.cycle is not earlier:
            self._time_reply()
        if self.conn.their_state not in (h11.IDLE, h11.SEND_BODY):
            self._request_due = None
        elif self._request_due is None and self.conn.their_state is h11.SEND_BODY:  # Pipelined.
            self._request_due = self.loop.time() + self.client_timeout

    def _time_reply(self) -> None:
        if self._processing:
            self._processing.cancel()
        is_fetch = any(name == b"sec-fetch-mode" for name, _ in self.headers)
        if is_fetch and self.conn.their_http_version == b"1.1":
            self._processing = self.loop.call_later(PROCESSING_SECONDS, self._send_processing)

    def _send_processing(self) -> None:
        if self.conn.our_state is h11.SEND_RESPONSE and not self.transport.is_closing():
            status = h11.InformationalResponse(status_code=102, headers=[], reason="Processing")
            self.transport.write(self.conn.send(status))
            self._time_reply()

    def _check_progress(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        stalled = unsent and unsent == self._unsent
        self._stalled_checks = self._stalled_checks + 1 if stalled else 0
        self._unsent = unsent
        late = self._request_due is not None and self.loop.time() > self._request_due
        if late or self._stalled_checks >= READER_TIMEOUTS * _CHECKS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self.client_timeout / _CHECKS, self._check_progress)
