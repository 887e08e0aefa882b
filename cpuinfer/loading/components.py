"""Finds, downloads and opens what a generator has beside its text: a draft head, and a tower."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from cpuinfer.checkpoint import draft_heads, hub
from cpuinfer.checkpoint.files.shards import component_files
from cpuinfer.checkpoint.gguf.choice import draft_heads_among, projectors_among
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.checkpoint.roles import StoredTensors
from cpuinfer.checkpoint.towers.mmproj import may_have_projector
from cpuinfer.checkpoint.towers.open import FAMILIES as TOWER_FAMILIES
from cpuinfer.checkpoint.towers.open import PROCESSOR_FILES, Tower, open_own_tower, open_projector
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError, MainModelError


@dataclass(frozen=True)
class Components:
    head: StoredTensors | None = None  # It runs on every rank, and changes no output.
    tower: Tower | None = None
    notices: tuple[str, ...] = ()

    def without_head(self, cause: object) -> "Components":
        notices = (*self.notices, f"the draft head is not used: {cause}")
        return replace(self, head=None, notices=notices)


def open_components(config: EngineConfig, checkpoint: Checkpoint, quiet: bool) -> Components:
    """Open the components that the flags ask for. One that nobody named may fail with a notice."""
    components = _with_tower(config, checkpoint, quiet)
    if config.draft_model:
        with beside_main_model("--draft-model"):
            return replace(components, head=_named_head(config, checkpoint, quiet))
    try:
        return replace(components, head=_own_head(config, checkpoint, quiet))
    except CpuinferError as error:
        return components.without_head(error)


@contextmanager
def beside_main_model(flag: str | None, cure: str = "choose another") -> Iterator[None]:
    """Replace advice that only the main model can take, for the model that `flag` names."""
    try:
        yield
    except MainModelError as error:
        if flag is None:
            raise
        raise CpuinferError(f"{flag}: {error.cause}; {cure}") from None


def _with_tower(config: EngineConfig, checkpoint: Checkpoint, quiet: bool) -> Components:
    if config.language_model_only:
        return Components()
    if config.mmproj:
        path = Path(config.mmproj).expanduser()
        return Components(tower=open_projector(checkpoint, path, config.image_max_tokens))
    try:
        return Components(tower=_own_tower(config, checkpoint, quiet))
    except CpuinferError as error:
        return Components(notices=(f"only text is served, and no images: {error}",))


def _own_tower(config: EngineConfig, checkpoint: Checkpoint, quiet: bool) -> Tower | None:
    path, tokens = checkpoint.folder, config.image_max_tokens
    repository = hub.Neighbours(config.model, path, config.download_dir, quiet)
    takes_projector = path.is_file() and may_have_projector(checkpoint)
    beside = repository.files() if takes_projector else []
    if files := repository.fetch(projectors_among(beside, path.name)):
        return open_projector(checkpoint, files[0], tokens)
    if not checkpoint.has_tower:
        return None
    if takes_projector:
        raise CpuinferError("a tower inside the model's GGUF file is not read; give an --mmproj")
    if path.is_file() or checkpoint.config.get("model_type") not in TOWER_FAMILIES:
        raise CpuinferError(f"the vision tower of {checkpoint.architecture} is not supported")
    if not any((path / name).exists() for name in PROCESSOR_FILES):
        repository.fetch([name for name in repository.files() if name in PROCESSOR_FILES])
    repository.fetch(component_files(path, checkpoint.config, "vision"))
    return open_own_tower(checkpoint, tokens)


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
