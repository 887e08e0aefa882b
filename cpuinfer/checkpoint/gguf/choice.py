"""Chooses the GGUF files of a repository that hold the wanted quantisation."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.gguf.architectures import ARCHITECTURES
from cpuinfer.checkpoint.gguf.header import parts_of
from cpuinfer.errors import CpuinferError

_DEFAULT = "Q4_K_M"
_AID = re.compile(r"mmproj|imatrix\.gguf$", re.IGNORECASE)
_NO_MODEL = re.compile(_AID.pattern + "|(^|/)mtp-", re.IGNORECASE)
_LABEL = re.compile(r"(?<![A-Z0-9])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*))")


def models_among(files: Collection[str]) -> list[str]:
    """Returns the first file of each GGUF model."""
    found = (file for file in files if file.endswith(".gguf") and not _NO_MODEL.search(file))
    return sorted({parts_of(file)[0] for file in found})


def gguf_hint(files: Collection[str]) -> str:
    found = models_among(files)
    return f"; name one of its GGUF files, such as {found[0]}" if found else ""


def choose(repository: str, files: Collection[str], wanted: str | None) -> list[str]:
    """Returns the files of one model. `wanted` is a quantisation or a file's name, in any case."""
    labels = {file: (_LABEL.findall(file.upper()) or [file])[-1] for file in models_among(files)}
    if not labels:
        raise CpuinferError(f"{repository} has no GGUF files; leave :{wanted} out")
    name = (wanted or _DEFAULT).upper()
    found = [file for file, label in labels.items() if name in (label, file.upper())]
    found = found or [file for file, label in labels.items() if label == f"UD-{name}"]
    if len(found) == 1:
        return parts_of(found[0])
    fault, choices = ("several", found) if found else ("no", sorted(set(labels.values())))
    raise CpuinferError(
        f"{repository} has {fault} {wanted or _DEFAULT} files; "
        f"name one as {repository}:{choices[0]}, from {', '.join(choices)}"
    )


def check_architecture(repository: str, files: Collection[str], summary: Mapping[str, Any]) -> None:
    """The hub's `summary` is of any one GGUF file, so it counts only if all are of one model."""
    names = (file.rpartition("/")[2].upper() for file in files if file.endswith(".gguf"))
    models = {_LABEL.split(name)[0].rstrip("-_.") for name in names if not _AID.search(name)}
    if len(models) == 1 and summary.get("architecture") not in (None, "clip"):  # A tower's.
        ConfigFields(summary, repository).choice("architecture", *ARCHITECTURES)
