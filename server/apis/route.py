"""How an API declares its routes, and what their handlers may use."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from cpuinfer.errors import CpuinferError, ErrorKind, RequestError
from cpuinfer.generation.generation import Generation
from cpuinfer.generation.prepare import Preparer
from cpuinfer.generation.request import GenerationRequest
from cpuinfer.loading.start import ChatModel, ModelRegistry
from cpuinfer.model.encoder import EncoderInput
from cpuinfer.retrieval.encoder import Encoder
from cpuinfer.server import limits
from cpuinfer.server.apis.body import Body, RequestBody
from cpuinfer.server.config import ApiConfig
from cpuinfer.server.wire import Json

M = TypeVar("M", bound=ChatModel | Encoder)

_LONGEST_MESSAGE = 2000  # A message may quote the request.


class ClientIdentity(NamedTuple):
    """Who sent a request. Callers with different keys share no cache and no stored response."""

    key: str = ""  # The digest of the API key, in hex; empty on a server without keys.
    address: str = ""

    def cache_salt(self, chosen: str | None) -> str | None:
        """The request's salt within its key. Digests have one length, so none can be forged."""
        if not self.key:
            return chosen
        return self.key if chosen is None else f"{self.key}:{chosen}"


@dataclass(frozen=True)
class Context:
    """The served models, as one request sees them."""

    config: ApiConfig
    models: ModelRegistry
    generator_preparer: Preparer | None
    started_at: int = field(default_factory=lambda: int(time.time()))
    gone: threading.Event | None = None  # Set once the client has left.
    caller: ClientIdentity = field(default_factory=ClientIdentity)

    @classmethod
    def open(cls, config: ApiConfig, models: ModelRegistry) -> Self:
        return cls(config, models, Preparer(models.generator) if models.generator else None)

    def close(self) -> None:
        if self.generator_preparer:
            self.generator_preparer.close()

    @property
    def max_sequences(self) -> int:
        """`--max-num-seqs`, or what the machine has made of its default."""
        return (self.models.generator or self).config.batch_limits().sequences

    @property
    def loaded(self) -> ChatModel:
        return self.models.generating()

    @property
    def preparer(self) -> Preparer:
        assert self.loaded and self.generator_preparer
        return self.generator_preparer

    @property
    def model_name(self) -> str:
        return self.config.model_names()[0]

    @property
    def most_tokens(self) -> int:
        """That one request may have tokenised."""
        return max(limits.PROMPT_TOKENS, self.loaded.engine.max_model_len)

    def names_of(self, model: ChatModel | Encoder) -> Sequence[str]:
        if isinstance(model, Encoder) and model.name != self.config.model:
            return [model.name]
        return self.config.model_names()

    def served(self) -> dict[str, ChatModel | Encoder]:
        """By name, the main model first."""
        served: dict[str, ChatModel | Encoder] = {}
        for model in (self.models.main, *self.models.encoders):
            for name in self.names_of(model):
                served.setdefault(name, model)
        return served

    def pick(self, name: str | None, able: Sequence[M]) -> M:
        """The one of this name among the models that can serve a request, or else the first."""
        for model in able:
            if not name or name in self.names_of(model):
                return model
        if name in self.served():
            message = f"The model `{name}` cannot do this; `{self.names_of(able[0])[0]}` can."
            raise RequestError(message, "model")
        served = ", ".join(f"`{each}`" for each in self.served())
        message = f"The model `{name}` does not exist. This server has {served}."
        raise RequestError(message, "model", ErrorKind.NOT_FOUND)

    def check_model(self, body: RequestBody) -> None:
        if body.GENERATES:
            self.pick(body.model, [self.loaded])

    def prepare(self, request: GenerationRequest) -> Generation:
        salt = self.caller.cache_salt(request.cache_salt)
        request = replace(request, max_prompt_tokens=self.most_tokens, cache_salt=salt)
        return self.preparer.prepare(request, self.gone)


class EncoderReply(NamedTuple):
    """A reply that waits for an encoder's rows, one for each passage."""

    encoder: Encoder
    passages: Sequence[EncoderInput]
    write: Callable[[np.ndarray], Json]


@dataclass(frozen=True)
class ErrorStyle:
    """What a family of routes has in common."""

    write_error: Callable[[RequestError], Json]
    error_schema: type[Body]  # For the OpenAPI spec.
    key_header: str | None = None  # Where its clients put the key, if not in `Authorization`.

    def error_body(self, error: Exception) -> Json:
        return self.write_error(for_client(error))


@dataclass(frozen=True)
class Route:
    """`handler(context, body, **path)` gives a `Writer`, an `EncoderReply`, JSON or a `Response`.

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


def for_client(error: Exception) -> RequestError:
    """Any fault, as a client may see it."""
    if not isinstance(error, CpuinferError):
        message = "Internal error; the server's log has the traceback."
        return RequestError(message, kind=ErrorKind.INTERNAL)
    message, half = str(error), _LONGEST_MESSAGE // 2
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[:half]} ... {message[-half:]}"
    message = message.encode(errors="replace").decode()
    if isinstance(error, RequestError):
        return RequestError(message, error.param, error.kind)
    return RequestError(message)


@contextmanager
def renamed(**names: str) -> Iterator[None]:
    """Blame a refusal on the field that the client sent, where the engine has another name."""
    try:
        yield
    except RequestError as error:
        old = error.param or ""
        if (new := names.get(old, old)) == old:
            raise
        # A name without an underscore is also a word, unless it is quoted.
        message = re.sub(rf"\b{old}\b" if "_" in old else rf"(?<=`){old}(?=`)", new, str(error))
        raise RequestError(message, new.partition(".")[0], error.kind) from None
