"""The models that a job serves, by their roles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.model.run.runner import Runner
from cpuinfer.mpi.world import World
from cpuinfer.retrieval.encoder import FLAGS, Encoder
from cpuinfer.text.chat.template import ChatTemplate
from cpuinfer.text.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatModel:
    """A model that generates."""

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


class ModelRegistry(NamedTuple):
    """All that one job serves: at most one model of each kind, on the same threads."""

    world: World
    generator: ChatModel | None
    encoders: tuple[Encoder, ...] = ()

    @property
    def main(self) -> ChatModel | Encoder:
        """The one that `--model` names."""
        return self.generator or self.encoders[-1]

    @property
    def fingerprints(self) -> str:
        return " ".join(model.fingerprint for model in (self.generator, *self.encoders) if model)

    def get_generator(self) -> ChatModel:
        if self.generator is None:
            raise RequestError(
                "No model here generates text. Serve one as the main model, and this one with "
                f"{FLAGS[self.encoders[-1].kind]}.",
                kind=ErrorKind.NOT_FOUND,
            )
        return self.generator

    def get_encoders(self, *kinds: str) -> list[Encoder]:
        """Those that are an "embedder" or a "reranker", in the order asked for."""
        found = [encoder for kind in kinds for encoder in self.encoders if encoder.kind == kind]
        if not found:
            message = f"There is no {kinds[0]} here; add one with {FLAGS[kinds[0]]} NAME."
            raise RequestError(message, kind=ErrorKind.NOT_FOUND)
        return found
