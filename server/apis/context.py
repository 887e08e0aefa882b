"""The context of a request: the served models, and who is asking."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeVar

from cpuinfer.errors import CpuinferError, ErrorKind, RequestError
from cpuinfer.generation.prepare import Preparer
from cpuinfer.loading.registry import ChatModel, ModelRegistry
from cpuinfer.retrieval.encoder import Encoder
from cpuinfer.server import limits
from cpuinfer.server.apis.body import RequestBody
from cpuinfer.server.config import ApiConfig

M = TypeVar("M", bound=ChatModel | Encoder)


class ClientIdentity(NamedTuple):
    """Who sent a request. Callers with different keys share no cache and no stored response."""

    key: str = ""  # The digest of the API key, in hex; empty on a server without keys.
    address: str = ""

    def cache_salt(self, chosen: str | None) -> str | None:
        """Scope a request's salt to its key. Digests have one length, so none can be forged."""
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
    identity: ClientIdentity = field(default_factory=ClientIdentity)
    adapter: tuple[str, ChatModel] | None = None  # The one that the request names.

    @classmethod
    def open(cls, config: ApiConfig, models: ModelRegistry) -> Self:
        context = cls(config, replace(models, adapters={}), None)
        if taken := context.served().keys() & models.adapters:
            raise CpuinferError(f"--lora-modules: the name {min(taken)!r} is a model's already")
        return cls(config, models, Preparer(models.generator) if models.generator else None)

    def close(self) -> None:
        if self.generator_preparer:
            self.generator_preparer.close()

    @property
    def max_sequences(self) -> int:
        """The value of `--max-num-seqs`, whose default depends on the machine."""
        generator = self.models.generator
        config = generator.config if generator else self.config
        return config.batch_limits().sequences

    @property
    def model(self) -> ChatModel:
        """The model that generates. The request is refused if there is none."""
        return self.adapter[1] if self.adapter else self.models.get_generator()

    @property
    def takes_images(self) -> bool:
        return bool(self.models.generator and self.models.generator.vision)

    @property
    def preparer(self) -> Preparer:
        self.models.get_generator()  # It refuses the request if no model generates.
        assert self.generator_preparer
        return self.generator_preparer

    @property
    def model_name(self) -> str:
        return self.adapter[0] if self.adapter else self.config.model_names()[0]

    @property
    def max_prompt_tokens(self) -> int:
        """The most tokens that one request may have tokenised."""
        return max(limits.PROMPT_TOKENS, self.model.engine.max_model_len)

    def names_of(self, model: ChatModel | Encoder) -> Sequence[str]:
        if isinstance(model, Encoder) and model.name != self.config.model:
            return [model.name]
        return self.config.model_names()

    def served(self) -> dict[str, ChatModel | Encoder]:
        """Return the served models by name, the main model first."""
        served: dict[str, ChatModel | Encoder] = {}
        for model in (self.models.main, *self.models.encoders):
            for name in self.names_of(model):
                served.setdefault(name, model)
        return served | self.models.adapters

    def pick(self, name: str | None, capable: Sequence[M]) -> M:
        """Return the model of this name among the `capable` ones; without a name, the first."""
        for model in capable:
            if not name or name in self.names_of(model):
                return model
        if name in self.served():
            message = f"The model `{name}` cannot do this; `{self.names_of(capable[0])[0]}` can."
            raise RequestError(message, "model")
        served = ", ".join(f"`{each}`" for each in self.served())
        message = f"The model `{name}` does not exist. This server has {served}."
        raise RequestError(message, "model", ErrorKind.NOT_FOUND)

    def for_request(self, body: RequestBody) -> Self:
        """Return this context with the adapter that the body names. Other names are checked."""
        if not body.GENERATES:
            return self
        if body.model and (adapted := self.models.adapters.get(body.model)):
            return replace(self, adapter=(body.model, adapted))
        self.pick(body.model, [self.model])
        return self
