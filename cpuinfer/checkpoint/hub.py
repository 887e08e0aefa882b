"""From a model's name to its folder. A model that is in the cache needs no network."""

import os
import re
from contextlib import suppress
from pathlib import Path

from cpuinfer.checkpoint.files.shards import weight_files
from cpuinfer.errors import CpuinferError

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


def locate(
    name: str,
    *,
    revision: str | None = None,
    download_dir: str | None = None,
    weights: bool = True,
    quiet: bool = False,
) -> Path:
    """The folder `name`, or that of the Hugging Face model `name`, downloaded if need be."""
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return path
    if name and os.path.exists(path):
        raise CpuinferError(f"{name} is a file; give the model's folder (GGUF is not supported)")
    if not _REPOSITORY.fullmatch(name):
        raise CpuinferError(f"there is no folder {name!r}")
    cache = Path(os.path.expanduser(download_dir)) if download_dir else _default_cache()
    cached = _snapshot(cache, name, revision or "main")
    usable = cached is not None and (_has_weights(cached) if weights else _has_tokenizer(cached))
    if cached and usable and _has_tokenizer(cached) and (cached / "tokenizer_config.json").exists():
        return cached

    from cpuinfer.checkpoint.download import download  # huggingface_hub is slow to import.

    try:
        return download(name, revision, cache, weights=weights, quiet=quiet)
    except CpuinferError:
        if cached and usable:  # The repository may have no more than this.
            return cached
        raise


def commit_of(folder: Path) -> str | None:
    """The commit that a folder in Hugging Face's cache holds."""
    return folder.name if folder.parent.name == "snapshots" else None


def _default_cache() -> Path:
    """huggingface_hub's, by its documented variables."""
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", os.path.join(caches, "huggingface"))
    older = os.environ.get("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub"))
    return Path(os.path.expandvars(os.path.expanduser(os.environ.get("HF_HUB_CACHE", older))))


def _snapshot(cache: Path, name: str, revision: str) -> Path | None:
    repository = cache / ("models--" + name.replace("/", "--"))
    with suppress(OSError, ValueError):
        revision = (repository / "refs" / revision).read_text().strip()
    folder = repository / "snapshots" / revision
    return folder if re.fullmatch("[0-9a-f]{40}", revision) and os.path.isdir(folder) else None


def _has_tokenizer(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in _TOKENIZERS)


def _has_weights(folder: Path) -> bool:
    try:
        weight_files(folder)
    except CpuinferError:
        return False
    return os.path.isfile(folder / "config.json")
