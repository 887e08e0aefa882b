"""HTTP/1.1 connections that a silent or slow client cannot keep for ever."""

import asyncio
from typing import ClassVar

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

BYTES_PER_SECOND = 2**16  # What a sender must keep up, once its patience is used.
READER_PATIENCE = 10  # Times the patience, for a reader that takes no byte.
_LOOKS = 4  # In each span of patience.


class Connection(H11Protocol):
    """On h11, since httptools drops the body of a request that offers HTTP/2.

    uvicorn itself only times the silence after a reply.
    """

    patience: ClassVar[float]

    @classmethod
    def patient_for(cls, seconds: float) -> type["Connection"]:
        return type(cls.__name__, (cls,), {"patience": seconds})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._request_due: float | None = self.loop.time() + self.patience
        self._unsent, self._stalled_looks = 0, 0
        self._timer = self.loop.call_later(self.patience / _LOOKS, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        due = self._request_due or self.loop.time() + self.patience
        self._request_due = due + len(data) / BYTES_PER_SECOND
        super().data_received(data)

    def handle_events(self) -> None:
        super().handle_events()
        if self.conn.their_state not in (h11.IDLE, h11.SEND_BODY):
            self._request_due = None
        elif self._request_due is None and self.conn.their_state is h11.SEND_BODY:  # Pipelined.
            self._request_due = self.loop.time() + self.patience

    def _look(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._stalled_looks = self._stalled_looks + 1 if unsent and unsent == self._unsent else 0
        self._unsent = unsent
        late = self._request_due is not None and self.loop.time() > self._request_due
        if late or self._stalled_looks >= READER_PATIENCE * _LOOKS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self.patience / _LOOKS, self._look)
