"""How an API declares its routes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpuinfer.model.encoder import EncoderInput
from cpuinfer.retrieval.encoder import Encoder
from cpuinfer.server.apis.body import RequestBody
from cpuinfer.server.apis.errors import ErrorStyle
from cpuinfer.server.wire import Json


class EncoderReply(NamedTuple):
    """A reply that waits for an encoder's rows, one for each input."""

    encoder: Encoder
    inputs: Sequence[EncoderInput]
    write: Callable[[np.ndarray], Json | Iterable[Any]]


@dataclass(frozen=True)
class Route:
    """An endpoint and its handler.

    `handler(context, body, **path)` gives a `Writer`, an `EncoderReply`, JSON or a `Response`.
    With a `body` it may run on a worker thread; without, it gets none, and runs on the event loop.
    Its name and docstring go into the OpenAPI spec.
    """

    method: str
    path: str
    handler: Callable[..., Any]
    error_style: ErrorStyle
    body: type[RequestBody] | None = None
    stream_type: str | None = None  # Its writer's, if it generates.
    media_type: str | None = "application/json"
    public: bool = False  # It needs no API key.
