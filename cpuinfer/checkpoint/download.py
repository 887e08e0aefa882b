"""Downloads from Hugging Face just the files that serving needs."""

import sys
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

from cpuinfer.checkpoint.description import describe, read_config
from cpuinfer.checkpoint.files import shards
from cpuinfer.checkpoint.quantized.schemes import SIDE_FILES, read_scheme
from cpuinfer.errors import CpuinferError

# In the order of download. `hub` takes a snapshot with the last of these, or with the weights
# that follow them, to be complete.
_SMALL_FILES = (
    *("config.json", "generation_config.json", *SIDE_FILES),
    *("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "vocab.json", "tokenizer.model", "tokenizer.json", "tokenizer_config.json"),
)


class _Bar(tqdm):
    """Drawn off a terminal too, which is where ranks under mpirun write."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pace = 0.1 if sys.stderr.isatty() else 2
        super().__init__(*arguments, **options | {"disable": False, "mininterval": pace})


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def download(name: str, revision: str | None, cache: Path, *, weights: bool, quiet: bool) -> Path:
    try:
        return _download(name, revision, cache, weights, quiet)
    except CpuinferError:
        raise
    except Exception as error:  # The HTTP library's own errors differ between releases.
        raise CpuinferError(_explain(error, name, revision, cache)) from error


def _download(name: str, revision: str | None, cache: Path, weights: bool, quiet: bool) -> Path:
    info = huggingface_hub.HfApi().model_info(name, revision=revision, timeout=30)
    listed = [file.rfilename for file in info.siblings or ()]

    def fetch(file: str, at: str | None, bar: type[tqdm] = _NoBar) -> Path:
        download = huggingface_hub.hf_hub_download
        return Path(download(name, file, revision=at, cache_dir=cache, tqdm_class=bar))

    templates = [file for file in listed if file.startswith("additional_chat_templates/")]
    small = [file for file in (*_SMALL_FILES, shards.INDEX) if file in listed]
    if not small or (weights and "config.json" not in small):
        gguf = " (GGUF is not supported)" if any(n.endswith(".gguf") for n in listed) else ""
        raise CpuinferError(f"{name} has no {'config.json' if weights else 'tokenizer'}{gguf}")
    # The first file records which commit the revision is; the rest come from that commit.
    folder = fetch(small[0], revision).parent
    if weights:
        config = read_config(folder)  # An unsupported model is refused before it is fetched.
        describe(config, None)
        read_scheme(folder, config)
    for file in (*templates, *small[1:]):
        fetch(file, folder.name)
    if weights:
        for file in shards.shard_names(folder, listed, name):
            fetch(file, folder.name, _NoBar if quiet else _Bar)
    return folder


def _explain(error: Exception, name: str, revision: str | None, cache: Path) -> str:
    sign_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: ask for access at https://huggingface.co/{name}, then {sign_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r} on Hugging Face; check --revision"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{name} is neither a folder nor a model on Hugging Face; if private, {sign_in}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{name} is neither a folder nor in {cache}; unset HF_HUB_OFFLINE to download it"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        cure = f"check the name, and {sign_in}" if status in (401, 403, 404) else "try again later"
        return f"{name} is not a folder, and Hugging Face answered HTTP {status} for it; {cure}"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"cannot download {name} to {cache}: {error.strerror}; choose a --download-dir"
    cause = (str(error).splitlines() or [type(error).__name__])[0]
    return (
        f"{name} is neither a folder nor in {cache}, and Hugging Face cannot be reached "
        f"({cause}); check the network, or give the model's folder"
    )
