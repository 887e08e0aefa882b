"""Finds, downloads and opens what a generator has beside its text: a draft head."""

from dataclasses import dataclass, replace
from pathlib import Path

from cpuinfer.checkpoint import draft_heads, hub
from cpuinfer.checkpoint.files.shards import component_files
from cpuinfer.checkpoint.gguf.choice import draft_heads_among
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.checkpoint.roles import StoredTensors
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError


@dataclass(frozen=True)
class Components:
    head: StoredTensors | None = None  # It runs on every rank, and decides no bit.
    notices: tuple[str, ...] = ()

    def without_head(self, cause: object) -> "Components":
        notices = (*self.notices, f"the draft head is not used: {cause}")
        return replace(self, head=None, notices=notices)


def open_components(config: EngineConfig, checkpoint: Checkpoint, quiet: bool) -> Components:
    """Open the components that the flags ask for. One that nobody named may fail with a notice."""
    if config.draft_model:
        return Components(_named_head(config, checkpoint, quiet))
    try:
        return Components(_own_head(config, checkpoint, quiet))
    except CpuinferError as error:
        return Components().without_head(error)


def _named_head(config: EngineConfig, checkpoint: Checkpoint, quiet: bool) -> StoredTensors | None:
    """Open `--draft-model` if it is a head. A whole model is left to rank 0."""
    assert config.draft_model
    found = hub.find(config.draft_model, download_dir=config.download_dir, quiet=quiet)
    if isinstance(found, hub.MissingWeights):
        if found.folder and not draft_heads.is_head(found.folder):
            return None
        found = found.download()
    return draft_heads.open_head(checkpoint, found) if draft_heads.is_head(found) else None


def _own_head(config: EngineConfig, checkpoint: Checkpoint, quiet: bool) -> StoredTensors | None:
    path = checkpoint.folder
    has_own = draft_heads.may_have_own_head(checkpoint)
    if config.speculate != "auto" or not (has_own or checkpoint.family.startswith("gemma4")):
        return None
    repository = hub.Neighbours(config.model, path, config.download_dir, quiet)
    if not path.is_file():
        repository.fetch(component_files(path, checkpoint.config, "draft"))
    head = draft_heads.open_own_head(checkpoint)
    if head is None and path.is_file():
        siblings: list[Path] = repository.fetch(draft_heads_among(repository.files(), path.name))
        head = draft_heads.open_head(checkpoint, siblings[0]) if siblings else None
    if head:
        head.check_arrays()
    return head
