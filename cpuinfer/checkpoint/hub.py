"""Finds a model's folder or GGUF file by its name, and downloads just what serving needs.

A model that is whole in Hugging Face's cache needs no network, and so stays at its commit.
"""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from cpuinfer.checkpoint.adapters.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from cpuinfer.checkpoint.config.checkpoint_config import parse_config, read_config
from cpuinfer.checkpoint.encoders.config import is_encoder_only, parse_encoder_config
from cpuinfer.checkpoint.families.gemma4 import ASSISTANTS
from cpuinfer.checkpoint.files import shards
from cpuinfer.checkpoint.gguf.choice import DEFAULT_TYPE, choose, models_among
from cpuinfer.checkpoint.gguf.header import is_gguf
from cpuinfer.checkpoint.quantized.schemes import read_scheme
from cpuinfer.checkpoint.side_files import MODEL_FILES, TOKENIZER_FILES, VOCABULARIES
from cpuinfer.checkpoint.stand_ins import RangeUnavailable, write_stand_in
from cpuinfer.errors import CpuinferError, MainModelError
from cpuinfer.terminal import Bar

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_ANSWER_SECONDS = 10
_PARALLEL_HEADERS = 8


@dataclass(frozen=True)
class MissingWeights:
    """A model whose weights are not downloaded yet. If it is a folder, its small files are."""

    repository: "_Repository"
    revision: str | None
    files: Sequence[str]  # Of the GGUF model, or else of the whole repository.
    folder: Path | None = None
    vocab_size: int | None = None  # Of a folder whose model generates.

    def download(self) -> Path:
        """Download the weights, and return the model's folder or GGUF file."""
        repository = self.repository
        fetch = partial(repository.fetch, revision=self.revision, shown=not repository.quiet)
        with repository.explaining_errors(self.revision):
            return self._gather(self.folder, fetch)

    @contextmanager
    def preview(self) -> Iterator[Path | None]:
        """Yield a copy of the model that has only its headers, if the server gives ranges."""
        with tempfile.TemporaryDirectory(prefix="cpuinfer-") as temporary:
            root = Path(temporary)
            try:
                path = None
                with suppress(RangeUnavailable, OSError):
                    if self.folder:
                        source = self.folder.absolute()
                        shutil.copytree(source, root, copy_function=os.symlink, dirs_exist_ok=True)
                    path = self._gather(
                        root if self.folder else None, partial(self._stand_ins, root)
                    )
                yield path
            except MainModelError as error:
                cause = error.cause.replace(temporary, self.repository.name)
                raise MainModelError(cause, error.cure) from None
            except CpuinferError as error:
                raise CpuinferError(str(error).replace(temporary, self.repository.name)) from None

    def _gather(self, folder: Path | None, fetch: shards.Fetch) -> Path:
        if folder is None:
            return fetch(self.files)[0]
        config = read_config(folder, self.repository.overrides)
        shards.gather(folder, self.files, self.repository.name, config, fetch)
        return folder

    def _stand_ins(self, root: Path, files: Sequence[str]) -> tuple[Path, ...]:
        def write(file: str) -> Path:
            path = root / file
            if ".." in path.parts or not path.is_relative_to(root):
                raise CpuinferError(f"{self.repository.name} lists {file!r}, which is outside it")
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                url = huggingface_hub.hf_hub_url(self.repository.name, file, revision=self.revision)
                write_stand_in(url, path)
            return path

        with ThreadPoolExecutor(_PARALLEL_HEADERS, "headers") as threads:
            return tuple(threads.map(write, files))


class Neighbours:
    """The files beside a model at `path`, which `name` found: in its folder, or its repository."""

    def __init__(self, name: str, path: Path, download_dir: str | None, quiet: bool) -> None:
        self._folder = path.parent if path.is_file() else path
        self._repository = None
        self._commit = commit_of(path)
        if self._commit and not os.path.exists(os.path.expanduser(name)):
            self._folder = next(p for p in (path, *path.parents) if p.name == self._commit)
            cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
            self._repository = _Repository(name.partition(":")[0], None, cache, True, quiet, None)

    def files(self) -> list[str]:
        """List them, without the network unless the cache lacks the repository's list."""
        listed = self._repository.listed(self._folder) if self._repository else None
        if self._repository and listed is None:
            with suppress(CpuinferError), self._repository.explaining_errors(self._commit):
                listed = self._repository.ask_for_files(self._commit)
        return listed or [path.name for path in self._folder.glob("*")]

    def fetch(self, files: Sequence[str]) -> list[Path]:
        """Return the paths of these files, once those of a repository have downloaded."""
        missing = [file for file in files if not os.path.exists(self._folder / file)]
        if self._repository and missing:
            with self._repository.explaining_errors(self._commit):
                self._repository.fetch(missing, self._commit, shown=not self._repository.quiet)
        return [self._folder / file for file in files]


def locate(
    name: str,
    *,
    revision: str | None = None,
    download_dir: str | None = None,
    weights: bool = True,
    quiet: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Return the path that `find` gives, once its weights have downloaded too."""
    found = find(
        name,
        revision=revision,
        download_dir=download_dir,
        weights=weights,
        quiet=quiet,
        overrides=overrides,
    )
    return found.download() if isinstance(found, MissingWeights) else found


def find(
    name: str,
    *,
    revision: str | None = None,
    download_dir: str | None = None,
    weights: bool = True,
    quiet: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Path | MissingWeights:
    """Find the folder or GGUF file `name`, or the Hugging Face model `name[:QUANTISATION]`.

    A folder's small files are downloaded and its config, with its `overrides`, is checked. Any
    weights are left to the caller, which may check more first. Without `weights`, only a tokenizer
    is wanted.
    """
    path = Path(os.path.expanduser(name))
    if name and (os.path.isdir(path) or (os.path.isfile(path) and is_gguf(path))):
        return path
    if name and os.path.exists(path):
        raise CpuinferError(f"{name} is a file, and not GGUF; give the model's folder")
    model, _, variant = name.partition(":")
    if not _REPOSITORY.fullmatch(model) or model.endswith(".gguf"):
        raise CpuinferError(f"there is no {'file' if '.gguf' in name else 'folder'} {name!r}")
    cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
    repository = _Repository(model, variant or None, cache, weights, quiet, overrides)

    cached = None if variant else repository.cached(revision)
    if not cached and (file := repository.cached_gguf(revision)):
        return file
    lacking = repository.lacking(cached) if cached else None
    if cached and lacking == []:
        return cached
    revision = cached.name if cached else revision
    try:
        with repository.explaining_errors(revision):
            return repository.download(revision)
    except CpuinferError as error:
        if not cached:
            raise
        if lacking:
            raise CpuinferError(f"the cached {name} lacks {', '.join(lacking)}: {error}") from None
        return cached


def commit_of(folder: Path) -> str | None:
    """Return the commit of a folder or a GGUF file in Hugging Face's cache."""
    places = folder.parents if folder.is_file() else [folder]
    return next((place.name for place in places if place.parent.name == "snapshots"), None)


def _bar_class(stack: ExitStack, shown: bool) -> type[Bar]:
    """Shows one of huggingface_hub's three bars, the bytes written, and closes it with `stack`."""

    class DownloadBar(Bar):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            is_written = options.get("unit") == "B" and options.get("desc") != "Downloading bytes"
            options |= {"desc": "Downloading", "disable": not (shown and is_written)}
            super().__init__(*arguments, **options)
            stack.callback(self.close)

        def set_description(self, *arguments: Any, **options: Any) -> None:
            """Keeps the description, which the library changes to its own terms."""

    return DownloadBar


@dataclass(frozen=True)
class _Repository:
    name: str
    variant: str | None  # Of a repository of GGUF files.
    cache: Path
    weights: bool
    quiet: bool
    overrides: Mapping[str, Any] | None

    def cached(self, revision: str | None) -> Path | None:
        """Return the revision's cached snapshot, if it has the weights or the vocabulary wanted."""
        with suppress(OSError, ValueError, CpuinferError):
            folder = Path(self._snapshot(revision, [], local_files_only=True))
            if self.weights and not (folder / ADAPTER_WEIGHTS).exists():
                shards.weight_files(folder, read_config(folder, self.overrides))
            if self.weights or any((folder / name).exists() for name in VOCABULARIES):
                return folder
        return None

    def cached_gguf(self, revision: str | None) -> Path | None:
        with suppress(OSError, ValueError, CpuinferError):
            folder = Path(self._snapshot(revision, [], local_files_only=True))
            present = [str(path.relative_to(folder)) for path in folder.rglob("*")]
            listed = self.listed(folder)
            # Without the list, a file that is alone in the cache may be one of many.
            chosen = self._gguf_files(listed or present, None if listed else DEFAULT_TYPE)
            files = [folder / file for file in chosen]
            if files and all(map(Path.exists, files)):
                return files[0]
        return None

    def lacking(self, folder: Path) -> list[str] | None:
        """Return the small files that a snapshot lacks, or None if its commit's are unknown."""
        if (listed := self.listed(folder)) is None:
            return None
        needed = _matching(listed, MODEL_FILES if self.weights else TOKENIZER_FILES)
        if "tokenizer.json" in needed:
            needed = [name for name in needed if name not in (*VOCABULARIES[1:], "merges.txt")]
        return [name for name in needed if not (folder / name).exists()]

    def _gguf_files(self, listed: Collection[str], default: str | None = None) -> list[str]:
        """Return the chosen GGUF model's files, or none if the repository is used as a folder."""
        only = models_among(listed) and not any(file.endswith(".safetensors") for file in listed)
        if self.variant or (only and (self.weights or not _small(listed))):
            return choose(self.name, listed, self.variant or default)
        return []

    def listed(self, folder: Path) -> list[str] | None:
        try:
            tree = huggingface_hub.get_cached_repo_tree(
                self.name, revision=folder.name, cache_dir=self.cache
            )
        except errors.CachedRepoTreeNotFoundError:
            return None
        return [file.path for file in tree]

    @contextmanager
    def explaining_errors(self, revision: str | None) -> Iterator[None]:
        try:
            yield
        except CpuinferError:
            raise
        except Exception as error:  # The HTTP library's own errors differ between releases.
            raise CpuinferError(_explain(error, self.name, revision, self.cache)) from error

    def ask_for_files(self, revision: str | None) -> list[str]:
        api = huggingface_hub.HfApi()
        info = api.model_info(self.name, revision=revision, timeout=_ANSWER_SECONDS)
        return [file.rfilename for file in info.siblings or ()]

    def download(self, revision: str | None) -> Path | MissingWeights:
        """Download a folder's small files, or choose the files of a GGUF model."""
        listed = self.ask_for_files(revision)
        if files := self._gguf_files(listed):
            return MissingWeights(self, revision, files)
        small = [file for file in _small(listed) if self.weights or file != ADAPTER_WEIGHTS]
        if self.weights and ADAPTER_CONFIG in listed:
            return self.fetch(small, revision)[0].parent  # It names its base.
        if not small or (self.weights and "config.json" not in small):
            wanted = "config.json" if self.weights else "tokenizer"
            raise CpuinferError(f"{self.name} has no {wanted}")
        folder = self.fetch(small, revision)[0].parent
        if not self.weights:
            return folder
        config = read_config(folder, self.overrides)
        if is_encoder_only(config):
            parse_encoder_config(folder, config, None)
            vocab_size = None
        elif config.get("model_type") in ASSISTANTS:
            vocab_size = None
        else:
            vocab_size = parse_config(config, None).model.spec.vocab_size
        read_scheme(folder, config)
        return MissingWeights(self, folder.name, listed, folder, vocab_size)

    def fetch(
        self, files: Sequence[str], revision: str | None, shown: bool = False
    ) -> tuple[Path, ...]:
        """Downloads files of one commit in parallel, and caches that commit's list of files."""
        # The library would put off Ctrl-C until its downloads end, so it is called on a thread.
        caller = ThreadPoolExecutor(1, "download")
        download = caller.submit(self._snapshot, revision, files, shown)
        caller.shutdown(wait=False)
        with suppress(OSError):  # Not every mirror gives the list. Then files come one by one.
            download.result()
        paths: list[Path] = []
        for file in files:
            with ExitStack() as stack:
                path = huggingface_hub.hf_hub_download(
                    self.name,
                    file,
                    revision=commit_of(paths[0]) if paths else revision,
                    cache_dir=self.cache,
                    tqdm_class=_bar_class(stack, shown),
                )
            paths.append(Path(path))
        return tuple(paths)

    def _snapshot(
        self,
        revision: str | None,
        files: Sequence[str],
        shown: bool = False,
        local_files_only: bool = False,
    ) -> str:
        with ExitStack() as stack:
            return huggingface_hub.snapshot_download(
                self.name,
                revision=revision,
                allow_patterns=[glob.escape(file) for file in files],
                cache_dir=self.cache,
                tqdm_class=_bar_class(stack, shown),
                local_files_only=local_files_only,
            )


def _small(listed: Collection[str]) -> list[str]:
    """The config and tokenizer files among a repository's, config.json first."""
    names = _matching(listed, MODEL_FILES)
    return [name for name in names if name != "tekken.json" or "tokenizer.json" not in names]


def _matching(names: Collection[str], patterns: Iterable[str]) -> list[str]:
    return [name for pattern in patterns for name in names if fnmatchcase(name, pattern)]


def _explain(error: Exception, name: str, revision: str | None, cache: Path) -> str:
    sign_in = "run `hf auth login` or set HF_TOKEN"
    absent = f"{name} is neither a folder nor whole in {cache}"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: ask for access at https://huggingface.co/{name}, then {sign_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r} on Hugging Face; check --revision"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{name} is neither a folder nor a model on Hugging Face; if private, {sign_in}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{absent}; unset HF_HUB_OFFLINE to download it"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        cure = f"check the name, and {sign_in}" if status in (401, 403, 404) else "try again later"
        return f"{name} is not a folder, and Hugging Face answered HTTP {status} for it; {cure}"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"cannot download {name} to {cache}: {error.strerror}; choose a --download-dir"
    cause = (str(error).splitlines() or [type(error).__name__])[0]
    return (
        f"{absent}, and Hugging Face cannot be reached ({cause}); "
        "check the network, or give the model's folder"
    )
