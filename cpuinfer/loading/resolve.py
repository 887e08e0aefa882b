"""From settings to the checkpoints that they name, on which all ranks agree."""

import glob
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from cpuinfer.checkpoint.config.checkpoint_config import read_config
from cpuinfer.checkpoint.encoders.config import is_encoder_only
from cpuinfer.checkpoint.encoders.pipeline import MODULES
from cpuinfer.checkpoint.files.digests import Hashing
from cpuinfer.checkpoint.files.versions import Snapshot
from cpuinfer.checkpoint.hub import Vet, locate
from cpuinfer.checkpoint.open import Checkpoint, open_checkpoint
from cpuinfer.checkpoint.side_files import TOKENIZER_FILES
from cpuinfer.config import NEAREST_DTYPES, EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.loading.fingerprint import Numerics
from cpuinfer.mpi.world import World
from cpuinfer.settings import flag_of
from cpuinfer.text.tokenizer.tokenizer import Tokenizer, load_tokenizer

T = TypeVar("T")

# Besides the model and its types, these shape every rank's buffers.
_SHARED_SETTINGS = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"),
    *("runner", "embedding_model", "rerank_model"),
)
# vLLM's types of KV cache, with the nearest here and how it differs.
KV_STAND_INS = {
    "bf16": ("fp16", "which is as small and has three more bits of precision"),
    "fp8": ("int8", "with a scale per token and head"),
}


class ResolvedModel(NamedTuple):
    """One model, whose weights are still on disk. `config.model` names it."""

    config: EngineConfig
    checkpoint: Checkpoint
    dtype: str
    kv_cache_dtype: str

    def numerics(self, weights: list[str]) -> Numerics:
        return Numerics.of(self.checkpoint, weights, self.dtype, self.kv_cache_dtype)

    @property
    def scores(self) -> bool | None:
        """True for a reranker, False for an embedder, and None for a generator."""
        return self.checkpoint.pooling_config.scores if self.checkpoint.pooling_config else None


def open_models(config: EngineConfig, world: World, quiet: bool) -> list[ResolvedModel]:
    """Collective. Encoders come first, since a generator's pool takes the memory that is left."""
    _check_agreement(world, {flag_of(name): getattr(config, name) for name in _SHARED_SETTINGS})
    models = _hosts_first(world, partial(_open_all, config, world, quiet))
    _check_agreement(world, {"their number of models": len(models)})
    for model in models:
        _check_agreement(world, {"--dtype": model.dtype, "--kv-cache-dtype": model.kv_cache_dtype})
        _check_same_checkpoint(world, model.numerics([]))
    return models


@contextmanager
def identifying(
    models: list[ResolvedModel], world: World, threads: int, quiet: bool
) -> Iterator[Callable[[], list[Numerics]]]:
    """Collective. Hashes the weights' files meanwhile. What it yields waits for that, and refuses
    the models if any of their files has changed."""
    files = [file for model in models for file in model.checkpoint.weight_versions]
    named_files = [snapshot for model in models for snapshot in _files_named_by_flags(model.config)]
    with ExitStack() as stack:

        def start() -> Hashing:
            return stack.enter_context(closing(Hashing(files, threads)))

        def finish() -> list[Numerics]:
            digests = _hosts_first(world, lambda: (ahead or start()).digests(quiet))
            for model in models:
                model.checkpoint.check_unchanged()
            for snapshot in named_files:
                snapshot.check()
            found = [
                model.numerics([digests[file] for file in model.checkpoint.weight_versions])
                for model in models
            ]
            for numerics in found:
                _check_same_checkpoint(world, numerics)
            return found

        ahead = start() if _is_first_on_host(world) else None
        yield finish


def open_tokenizer(config: EngineConfig, quiet: bool, folder: Path, vocab_size: int) -> Tokenizer:
    path, name = folder, config.tokenizer
    if name is not None and os.path.isfile(os.path.expanduser(name)):
        path = Path(name).expanduser()
    elif name is not None:
        path = locate(name, download_dir=config.download_dir, weights=False, quiet=quiet)
    return load_tokenizer(path, vocab_size)


def open_draft(config: EngineConfig, tokenizer: Tokenizer, quiet: bool) -> Checkpoint | None:
    if not (name := config.draft_model):
        return None
    folder = locate(name, download_dir=config.download_dir, quiet=quiet, vet=load_tokenizer)
    checkpoint = open_checkpoint(folder)
    own = load_tokenizer(folder, checkpoint.spec.vocab_size)
    shared = min(own.vocab_size, tokenizer.vocab_size)
    # Sister models often name their special tokens differently, which only costs a few guesses.
    ids = [token for token in range(0, shared, 1 + shared // 2000) if token not in own.special_ids]
    if sum(own.token_bytes(token) != tokenizer.token_bytes(token) for token in ids) > len(ids) / 20:
        raise CpuinferError(f"--draft-model {name} has another vocabulary than {config.model}")
    return checkpoint


def _files_named_by_flags(config: EngineConfig) -> Iterator[Snapshot]:
    """The local files that stand in for a checkpoint's own."""
    for name, patterns in (
        (config.tokenizer, TOKENIZER_FILES),
        (config.chat_template, ()),
        (config.generation_config, ("generation_config.json",)),
    ):
        path = Path(os.path.expanduser(name or ""))
        if name and os.path.isdir(path):
            yield Snapshot(path, patterns)
        elif os.path.isfile(path):
            yield Snapshot(path.parent, (glob.escape(path.name), *patterns))


def _open_all(config: EngineConfig, world: World, quiet: bool) -> list[ResolvedModel]:
    vet = None if world.rank else partial(open_tokenizer, config, quiet)
    models = _open_main(config, _locate(config, quiet, vet))
    for setting, scores in (("embedding_model", False), ("rerank_model", True)):
        if (name := getattr(config, setting)) is None:
            continue
        kind = "a reranker" if scores else "an embedder"
        if any(model.scores == scores for model in models):
            raise CpuinferError(f"{config.model} is {kind} already; leave {flag_of(setting)} out")
        own = EngineConfig(name, download_dir=config.download_dir, dtype=config.retrieval_dtype)
        opened = _open(own, _locate(own, quiet), encoder=True)
        if opened.scores != scores:
            raise CpuinferError(f"{flag_of(setting)} needs {kind}, and {name} is not one")
        models.insert(0, opened)
    return models


def _open_main(config: EngineConfig, folder: Path) -> list[ResolvedModel]:
    """A decoder with sentence-transformers' files does all that it can of the two."""
    if config.runner != "auto":
        return [_open(config, folder, encoder=config.runner == "pooling")]
    if not os.path.lexists(folder / "config.json"):
        return [_open(config, folder, encoder=False)]
    encodes = is_encoder_only(read_config(folder, config.hf_overrides))
    if encodes or not os.path.lexists(folder / MODULES):
        return [_open(config, folder, encoder=encodes)]
    models, faults = [], []
    for encoder in (True, False):
        try:
            models.append(_open(config, folder, encoder=encoder))
        except CpuinferError as fault:
            faults.append(fault)
    if not models:
        raise faults[0]
    return models


def _locate(config: EngineConfig, quiet: bool, vet: Vet | None = None) -> Path:
    return locate(
        config.model,
        revision=config.revision,
        download_dir=config.download_dir,
        quiet=quiet,
        overrides=config.hf_overrides,
        vet=vet,
    )


def _open(config: EngineConfig, folder: Path, *, encoder: bool) -> ResolvedModel:
    if encoder:  # Its keys and values last for one layer, so nothing is saved by rounding them.
        config = replace(config, kv_cache_dtype="fp16")
    checkpoint = open_checkpoint(
        folder,
        max_model_len=config.max_model_len,
        quantization=config.quantization,
        overrides=config.hf_overrides,
        encoder=encoder,
    )
    dtype = _auto_dtype(checkpoint, encoder) if config.dtype == "auto" else config.dtype
    if dtype in NEAREST_DTYPES:
        dtype = NEAREST_DTYPES[dtype]
        notices = (*checkpoint.notices, f"--dtype {config.dtype} selects {dtype}, the nearest type")
        checkpoint = replace(checkpoint, notices=notices)
    kv_dtype = KV_STAND_INS.get(config.kv_cache_dtype, [config.kv_cache_dtype])[0]
    return ResolvedModel(config, checkpoint, dtype, kv_dtype)


def _auto_dtype(checkpoint: Checkpoint, encoder: bool) -> str:
    if checkpoint.stored_dtype != "bf16":
        return "fp16"
    # w16a16 is faster, but would move the vectors that users' indexes hold.
    return "bf16" if encoder else "w16a16"


def _hosts_first(world: World, work: Callable[[], T]) -> T:
    """One rank of each host goes first, so that the others find its downloads and digests."""
    first = _is_first_on_host(world)
    with world.together():
        results = [work()] if first else []
    return results[0] if results else work()


def _is_first_on_host(world: World) -> bool:
    hosts = world.share(socket.gethostname())
    return hosts.index(hosts[world.rank]) == world.rank


def _check_same_checkpoint(world: World, numerics: Numerics) -> None:
    _check_agreement(world, {"the checkpoint": numerics.digest()[:12]})


def _check_agreement(world: World, own: dict[str, object]) -> None:
    first, *others = world.share(own)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other[name] != value:
                raise CpuinferError(
                    f"ranks differ in {name}: rank 0 has {value} and rank {rank} has {other[name]}"
                )
