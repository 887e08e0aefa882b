"""The models that a job serves, by their roles."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.images.processor import ImageProcessor
from cpuinfer.loading.adapters import NamedAdapter
from cpuinfer.loading.fingerprint import fingerprint_of
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.weights.adapter import Adapter
from cpuinfer.mpi.world import World
from cpuinfer.retrieval.encoder import Encoder
from cpuinfer.settings import flag_of
from cpuinfer.text.chat.template import ChatTemplate
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

Role = Literal["generator", "embedder", "reranker", "draft", "vision"]
# The setting that serves an encoder of each role beside the main model.
ENCODER_SETTINGS: dict[Role, str] = {"embedder": "embedding_model", "reranker": "rerank_model"}


class Vision(NamedTuple):
    """What lets a generator take images."""

    tower: Runner
    processor: ImageProcessor


@dataclass(frozen=True)
class ChatModel:
    """A loaded generator, with its engine, tokenizer and chat template."""

    config: EngineConfig  # With the batch limits that were chosen for the machine.
    world: World
    checkpoint: Checkpoint
    dtype: str
    kv_cache_dtype: str
    runner: Runner
    draft: Runner | None
    engine: Engine
    tokenizer: Tokenizer
    template: ChatTemplate
    sampling_defaults: dict[str, Any]
    fingerprint: str
    fingerprint_parts: dict[str, str]
    vision: Vision | None = None
    adapter: NamedAdapter | None = None

    @property
    def adapter_weights(self) -> Adapter | None:
        return self.adapter.weights if self.adapter else None

    def with_adapter(self, adapter: NamedAdapter) -> Self:
        """Return this model with an adapter: the same engine, and another fingerprint."""
        parts = self.fingerprint_parts | {"adapter": adapter.weights.digest}
        return replace(
            self, adapter=adapter, fingerprint=fingerprint_of(parts), fingerprint_parts=parts
        )


@dataclass(frozen=True)
class ModelRegistry:
    """The models that one job serves: at most one of each role, all on the same threads."""

    world: World
    main: ChatModel | Encoder  # The one that `--model` names. It is also one of the next three.
    generator: ChatModel | None
    embedder: Encoder | None
    reranker: Encoder | None
    adapters: dict[str, ChatModel] = field(default_factory=dict)  # They may change while serving.

    @property
    def encoders(self) -> tuple[Encoder, ...]:
        return tuple(encoder for encoder in (self.reranker, self.embedder) if encoder)

    @property
    def fingerprints(self) -> str:
        models = (self.generator, *self.encoders, *self.adapters.values())
        return " ".join(model.fingerprint for model in models if model)

    def get_generator(self) -> ChatModel:
        """Return the generator for a request, which is refused if there is none."""
        if self.generator is None:
            raise self.no_generator_error()
        return self.generator

    def no_generator_error(self) -> RequestError:
        role: Role = "embedder" if self.main is self.embedder else "reranker"
        return RequestError(
            "No model here generates text. Serve one as the main model, and this one with "
            f"{flag_of(ENCODER_SETTINGS[role])}.",
            kind=ErrorKind.NOT_FOUND,
        )

    def get_encoders(self, *roles: Role) -> list[Encoder]:
        """Return the encoders in the order of `roles`. A request is refused if there is none."""
        found = [encoder for role in roles for encoder in self.encoders if encoder.role == role]
        if not found:
            flag = flag_of(ENCODER_SETTINGS[roles[0]])
            message = f"There is no {roles[0]} here; add one with {flag} NAME."
            raise RequestError(message, kind=ErrorKind.NOT_FOUND)
        return found
